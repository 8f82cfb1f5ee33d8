"""Leave no tensor on meta, uninitialised or untied after a transformers `from_pretrained`."""

from __future__ import annotations

from typing import Any

from loadguard.patches._calls import Args, Function, Kwargs, loading_pretrained
from loadguard.patches.pretrained_tensors.shortcuts import convert_5, flag_loaded_4, set_tensor_4, set_tensors_4
from loadguard.patches.pretrained_tensors.version_4 import initialize_4, load_4
from loadguard.patches.pretrained_tensors.version_5 import initialize_5, load_5, move_missing_5

__all__ = [
    "convert_5",
    "flag_loaded_4",
    "initialize_4",
    "initialize_5",
    "load_4",
    "load_5",
    "move_missing_5",
    "set_tensor_4",
    "set_tensors_4",
]


def from_pretrained(wrapped: Function, cls: type, args: Args, kwargs: Kwargs) -> Any:
    with loading_pretrained(cls, args, kwargs):
        return wrapped(*args, **kwargs)
