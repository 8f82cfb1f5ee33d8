"""Raise at the first forward of a model that still has holes. Several CPU kernels would return garbage."""

from __future__ import annotations

from typing import Any

import torch
from torch import nn

from loadguard.core import guard, load
from loadguard.core.assign import add_parameter, is_torchs_own
from loadguard.core.log import entry_of
from loadguard.core.tensors import storage_of, unobserved
from loadguard.patches._calls import Args, Function, Kwargs


def register_parameter(original: Function, switch: Any) -> Function:
    guard.enabled = switch
    is_compiling = torch.compiler.is_compiling
    is_stock = is_torchs_own(original)

    def register(self: nn.Module, name: str, param: Any) -> None:
        if param is None or is_compiling():
            return original(self, name, param)
        with unobserved():  # under a mode, even `is_meta` is a call into Python
            is_added = is_stock and add_parameter(self, name, param)
            is_meta = isinstance(param, torch.Tensor) and param.is_meta
        if not is_added:
            original(self, name, param)
        if is_meta:
            _watch(self, name, param)

    return register


def register_buffer(original: Function, switch: Any) -> Function:
    is_compiling = torch.compiler.is_compiling

    def register(self: nn.Module, name: str, tensor: Any, persistent: bool = True) -> None:
        original(self, name, tensor, persistent)
        # With nothing to restore it from, a meta buffer alone is no sign of a fault.
        if not is_compiling() and isinstance(tensor, torch.Tensor) and tensor.is_meta and entry_of(storage_of(tensor)):
            _watch(self, name, tensor)

    return register


def _watch(module: nn.Module, name: str, tensor: torch.Tensor) -> None:
    if load.current() is None and guard.enabled:  # a library's loader is checked as a whole when it ends
        with unobserved():
            guard.watch(module, name, tensor)


def getstate(original: Function, switch: Any) -> Function:
    def __getstate__(self: nn.Module) -> Any:
        if not torch.compiler.is_compiling():
            guard.release_if_whole(self)
        return original(self)

    return __getstate__


def script(wrapped: Function, _: None, args: Args, kwargs: Kwargs) -> Any:
    guard.arm(args[0] if args else kwargs["nn_module"], [])  # TorchScript would try to compile the hook
    return wrapped(*args, **kwargs)
