"""Keep the `_init_weights` that transformers 5 runs after a load from changing what was loaded."""

from __future__ import annotations

from typing import Any

from torch import Tensor, nn

from loadguard.core import load
from loadguard.core.shield import Shield, shielded
from loadguard.core.slots import SAVED, slots
from loadguard.patches import _transformers
from loadguard.patches._calls import Args, Function, Kwargs
from loadguard.report import Finding


def initialize_missing_keys(wrapped: Function, model: nn.Module, args: Args, kwargs: Kwargs) -> Any:
    subject = _transformers.subject_of(model)
    if subject is not None and not _transformers.is_custom(model):
        # The library's own classes never replace a tensor here, which saves a healthy load one walk of the model.
        with Shield((name, tensor) for name, tensor in subject.saved_now() if _is_loaded(tensor)) as shield:
            result, spared = wrapped(*args, **kwargs), shield.spared
    else:
        held = slots(model, attributes=False)
        with shielded([slot for slot in held if slot.kind in SAVED and _is_loaded(slot.tensor)]) as spared:
            result = wrapped(*args, **kwargs)
    load.note_repairs(model, (Finding("restored", name, "kept from _init_weights") for name in dict.fromkeys(spared)))
    return result


def _is_loaded(tensor: Tensor) -> bool:
    return "_is_hf_initialized" in vars(tensor) and not tensor.is_meta
