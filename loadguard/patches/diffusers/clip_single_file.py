"""Let `from_single_file` build a text encoder that no longer has the `text_model` level it reaches through."""

from __future__ import annotations

import contextlib
import types
from typing import Any

from loadguard.core.per_thread import attribute_on
from loadguard.patches.arguments import Function


def create_clip_model(wrapped: Function, /, cls: Any, **arguments: Any) -> Any:
    def build(config: Any) -> Any:
        model = cls(config)
        if not hasattr(model, "text_model"):
            levels.enter_context(attribute_on(model, "text_model", types.SimpleNamespace(**model._modules)))
        return model

    vars(build)["config_class"] = cls.config_class
    with contextlib.ExitStack() as levels:
        return wrapped(build, **arguments)
