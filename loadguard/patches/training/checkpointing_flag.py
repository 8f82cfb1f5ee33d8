"""A `gradient_checkpointing` flag set by hand checkpoints.

The flag is watched where it is written. Watching reads, through `__getattr__` or a property, would tax every forward.
"""

from __future__ import annotations

import gc
import sys
from collections.abc import Callable
from itertools import compress
from typing import Any

import torch
from torch import nn

from loadguard.checkpointing import propagate
from loadguard.checkpointing.default_function import DEFAULT
from loadguard.checkpointing.flags import has_flag, is_on, own_function
from loadguard.checkpointing.source import FLAG, FUNCTION
from loadguard.core.call_stack import module_classes
from loadguard.core.tensors import runs_eagerly
from loadguard.wrapping import Switch

_WATCHED = frozenset({FLAG, FUNCTION})


class _DefaultFunction:
    """Answers for a module that has a flag and no function. It has no `__set__`, so an instance's own comes first."""

    def __get__(self, module: nn.Module | None, owner: type | None = None) -> Any:
        # A mixin listed after Module comes after this in the method resolution order.
        inherited = getattr(super(nn.Module, owner if module is None else module), FUNCTION, None)
        if module is None or inherited is not None:
            return inherited
        # A function that is itself a module is registered as a child, and found by __getattr__.
        if not has_flag(module) or FUNCTION in module.__dict__.get("_modules", ()):
            raise AttributeError(FUNCTION)
        return DEFAULT


default_function = _DefaultFunction()


def list_attributes(original: Callable[..., list[str]], switch: Switch) -> Callable[..., list[str]]:
    """Keep the default out of `dir()`: torch.compile reads every name listed there, and most modules lack this one."""

    def __dir__(self: nn.Module) -> list[str]:
        names = original(self)
        if switch.on and FUNCTION in names and getattr(type(self), FUNCTION, None) is None:
            names.remove(FUNCTION)  # an instance's own is listed a second time
        return names

    return __dir__


def set_attribute(original: Callable[..., None], switch: Switch) -> Callable[..., None]:
    @runs_eagerly
    def set_watched(self: nn.Module, name: str, value: Any) -> None:
        if torch.compiler.is_compiling() or not switch.on:
            return original(self, name, value)
        was_on, previous = is_on(self), own_function(self)
        original(self, name, value)
        if name == FLAG:
            propagate.flag_was_set(self, was_on)
        else:
            propagate.function_was_set(self, previous)

    # Every assignment to every module comes by here, so its frame is as small as can be.
    def __setattr__(self: nn.Module, name: str, value: Any) -> None:
        return set_watched(self, name, value) if name in _WATCHED else original(self, name, value)

    _catch_up_with_live_models()
    return __setattr__


def set_state(original: Callable[..., None], switch: Switch) -> Callable[..., None]:
    def __setstate__(self: nn.Module, attributes: Any) -> None:
        original(self, attributes)
        if FLAG in self.__dict__ and switch.on and is_on(self):
            propagate.catch_up(self)

    return __setstate__


def _catch_up_with_live_models() -> None:
    """Find flags that were set before install(). Only the garbage collector knows the modules that exist."""
    libraries = map(sys.modules.get, ("transformers.modeling_utils", "diffusers.models.modeling_utils"))
    if all(library is None or getattr(library.__spec__, "_initializing", False) for library in libraries):
        return  # it is only now being imported, so it has made no model
    classes = module_classes()
    objects = gc.get_objects()
    # By exact type: isinstance() would wake every lazy proxy in the process.
    for module in compress(objects, map(set(map(id, classes)).__contains__, map(id, map(type, objects)))):
        if is_on(module):
            propagate.catch_up(module)
