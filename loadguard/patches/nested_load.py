"""Let a constructor load its backbone for real while an outer loader builds it on meta."""

from __future__ import annotations

import sys
from typing import Any

import torch

from loadguard.core import swaps
from loadguard.core.load import current
from loadguard.core.record import off_meta
from loadguard.patches._calls import Args, Function, Kwargs


def from_pretrained(wrapped: Function, cls: type, args: Args, kwargs: Kwargs) -> Any:
    outer = current()
    if outer is None or not outer.is_in_constructor():
        return wrapped(*args, **kwargs)
    transformers = sys.modules.get("transformers.modeling_utils")
    is_version_5 = hasattr(transformers, "LoadStateDictConfig") and issubclass(cls, transformers.PreTrainedModel)  # type: ignore[union-attr]
    if is_version_5 and kwargs.get("dtype") is None and kwargs.get("torch_dtype") is None:
        # The default of version 5, the backbone's own dtype, would also round the outer checkpoint's weights to it.
        kwargs = {**kwargs, "dtype": torch.get_default_dtype()}
    with swaps.unswapped(), off_meta():
        return wrapped(*args, **kwargs)
