"""open_clip finds the end of a text by an argmax over int64 token ids. An export gets them as int32."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from loadguard.wrapping import Switch


def _is_exporting() -> bool:
    # A program made by torch.export is traced before the ONNX exporter sees it. Older torch has no flag for that.
    return torch.onnx.is_in_onnx_export() or (hasattr(torch.compiler, "is_exporting") and torch.compiler.is_exporting())


def pool(original: Callable[..., Any], switch: Switch) -> Callable[..., Any]:
    def text_global_pool(x: Any, text: Any = None, pool_type: str = "argmax", *args: Any, **kwargs: Any) -> Any:
        if switch.on and pool_type == "argmax" and text is not None and _is_exporting():
            text = text.to(torch.int32)  # lossless: the ids have just indexed an embedding table
        return original(x, text, pool_type, *args, **kwargs)

    # torch.jit.script would compile the original's source against this module's globals.
    vars(text_global_pool)["__prepare_scriptable__"] = lambda: original
    return text_global_pool
