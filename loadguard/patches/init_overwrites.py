"""Keep the `_init_weights` that transformers 5 runs after a load from changing what was loaded."""

from __future__ import annotations

from typing import Any

from torch import nn

from loadguard.core import load
from loadguard.core.shield import shielded
from loadguard.core.slots import SAVED, slots
from loadguard.patches._calls import Args, Function, Kwargs
from loadguard.report import Finding


def initialize_missing_keys(wrapped: Function, model: nn.Module, args: Args, kwargs: Kwargs) -> Any:
    held = slots(model, attributes=False)
    loaded = [s for s in held if s.kind in SAVED and "_is_hf_initialized" in vars(s.tensor) and not s.tensor.is_meta]
    with shielded(loaded) as spared:
        result = wrapped(*args, **kwargs)
    load.note_repairs(model, (Finding("restored", name, "kept from _init_weights") for name in dict.fromkeys(spared)))
    return result
