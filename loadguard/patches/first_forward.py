"""Raise at the first forward of a model that still has holes. Several CPU kernels would return garbage."""

from __future__ import annotations

from typing import Any

import torch
from torch import nn

from loadguard.core import guard, load
from loadguard.core.tensors import unobserved
from loadguard.patches._calls import Args, Function, Kwargs


def register_parameter(original: Function, switch: Any) -> Function:
    guard.enabled = switch
    is_compiling = torch.compiler.is_compiling

    def register(self: nn.Module, name: str, param: Any) -> None:
        original(self, name, param)
        if param is None or is_compiling():
            return
        with unobserved():
            # A library's loader is checked as a whole when it ends.
            if param.is_meta and switch.on and load.current() is None:
                guard.watch(self, name, param)

    return register


def getstate(original: Function, switch: Any) -> Function:
    def __getstate__(self: nn.Module) -> Any:
        if not torch.compiler.is_compiling():
            guard.release_if_whole(self)
        return original(self)

    return __getstate__


def script(wrapped: Function, _: None, args: Args, kwargs: Kwargs) -> Any:
    guard.release_if_whole(args[0] if args else kwargs["nn_module"])
    return wrapped(*args, **kwargs)
