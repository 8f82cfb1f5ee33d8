"""Note where a meta tensor is registered, which is how its ties are known and its module is watched."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn

from loadguard.core.loading import loader_call
from loadguard.core.loading.forward_check import watch_registered
from loadguard.core.notes import note_of
from loadguard.core.tensors import unobserved
from loadguard.patches.arguments import Function
from loadguard.patches.shortcuts import torch_load

_is_compiling = torch.compiler.is_compiling


def register_parameter(original: Function, switch: Any) -> Function:
    may_add = torch_load.may_stand_in_for(original)

    def register(self: nn.Module, name: str, param: Any) -> None:
        if param is None or _is_compiling():
            return original(self, name, param)
        with unobserved():  # under a mode, even `is_meta` is a call into Python
            is_meta = isinstance(param, Tensor) and param.is_meta and switch.on
            if is_meta and may_add and torch_load.add_parameter(self, name, param):
                return _watch(self, name, param)
        original(self, name, param)
        if is_meta:
            with unobserved():
                _watch(self, name, param)

    return register


def register_buffer(original: Function, switch: Any) -> Function:
    def register(self: nn.Module, name: str, tensor: Any, persistent: bool = True) -> None:
        original(self, name, tensor, persistent)
        if not _is_compiling() and isinstance(tensor, Tensor) and switch.on:
            with unobserved():
                # With nothing to restore it from, a meta buffer alone is no sign of a fault.
                if tensor.is_meta and note_of(tensor).token is not None:
                    _watch(self, name, tensor)

    return register


def _watch(module: nn.Module, name: str, tensor: Tensor) -> None:
    if loader_call.current() is None:  # a library's loader is checked as a whole when it ends
        watch_registered(module, name, tensor)
