"""Record what a constructor does under `torch.device("meta")`, and answer it when it reads a value."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from loadguard.core import canary, streams
from loadguard.core.log import log_copy, log_storage_copy, ref_of
from loadguard.core.reads import is_shared, settle
from loadguard.core.record import is_recording, observe
from loadguard.core.tensors import META, storage_of, unobserved
from loadguard.patches._calls import Args, Function, Kwargs


def device_context(original: Function, switch: Any) -> Function:
    is_compiling = torch.compiler.is_compiling

    def __torch_function__(self: Any, func: Any, types: Any, args: Args = (), kwargs: Kwargs | None = None) -> Any:
        if is_compiling() or (self.device != META and self.device.type != "meta") or not switch.on:  # `type` is slow
            return original(self, func, types, args, kwargs)
        return observe(original, self, func, types, args, kwargs or {})

    return __torch_function__


def manual_seed(wrapped: Function, _: None, args: Args, kwargs: Kwargs) -> Any:
    generator = wrapped(*args, **kwargs)
    if not torch.compiler.is_compiling():
        streams.note_seed(is_recording())
    return generator


def deepcopy(original: Function, switch: Any) -> Function:
    def __deepcopy__(self: Tensor, memo: dict[Any, Any]) -> Tensor:
        is_new = id(self) not in memo
        copy = original(self, memo)
        if switch.on and is_new and not torch.compiler.is_compiling():
            with unobserved():
                _follow(self, copy, memo)
        return copy

    return __deepcopy__


def _follow(original: Tensor, copy: Tensor, memo: dict[Any, Any]) -> None:
    if not original.is_meta:
        canary.copy_mark(original, copy)
    elif isinstance(original, torch.nn.Parameter):
        log_copy(original, copy)
    elif (ref := ref_of(original)) is not None:
        # A real tensor is copied with its whole storage, so copies of views stay views. A meta one is only cloned.
        key = ("loadguard", ref.token)
        if key not in memo:
            memo[key] = log_storage_copy(ref)
        copy.data = ref.view(memo[key])
    if is_shared(storage_of(original)):
        settle(copy)
