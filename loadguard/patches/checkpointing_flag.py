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

from loadguard.core.assign import is_torchs_own
from loadguard.core.checkpointing.code import FLAG, FUNCTION
from loadguard.core.checkpointing.flags import has_flag, is_on, own_function
from loadguard.patches import _checkpointing_state as state
from loadguard.patches._checkpointing_function import DEFAULT
from loadguard.wrapping import Switch

_WATCHED = frozenset({FLAG, FUNCTION})
_PLAIN_TYPES = frozenset({int, float, bool, str, tuple, list, dict, type(None)})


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
    is_compiling = torch.compiler.is_compiling
    is_stock = is_torchs_own(original)
    child_hooks = nn.modules.module._global_module_registration_hooks

    # One function, since torch.compile passes over a frame of this name and would compile a helper's.
    def __setattr__(self: nn.Module, name: str, value: Any) -> None:
        if is_compiling():
            return original(self, name, value)
        own = self.__dict__
        if name not in _WATCHED and not (FLAG in own and (name == "training" or isinstance(value, nn.Module))):
            # torch is slow to set a plain value, or a new parameter or child. Saving that pays for our wrappers.
            is_free = "_modules" in own and not (name in own["_parameters"] or name in own["_buffers"])
            if is_stock and is_free and name not in own["_modules"]:
                if type(value) in _PLAIN_TYPES:
                    return super(nn.Module, self).__setattr__(name, value)
                if type(value) is nn.Parameter and name not in own:
                    return self.register_parameter(name, value)
                if isinstance(value, nn.Module) and name not in own and not child_hooks:
                    own["_modules"][name] = value
                    return None
            return original(self, name, value)
        if not switch.on:
            return original(self, name, value)
        was_on, previous = is_on(self), own_function(self)
        original(self, name, value)
        if name == FLAG:
            state.flag_was_set(self, was_on)
        elif name == FUNCTION:
            state.function_was_set(self, previous)
        elif was_on:
            state.catch_up(self)

    _catch_up_with_live_models()
    return __setattr__


def set_state(original: Callable[..., None], switch: Switch) -> Callable[..., None]:
    def __setstate__(self: nn.Module, attributes: Any) -> None:
        original(self, attributes)
        if switch.on and is_on(self):
            state.catch_up(self)

    return __setstate__


def _catch_up_with_live_models() -> None:
    """Find flags that were set before install(). Only the garbage collector knows the modules that exist."""
    if not {"transformers.modeling_utils", "diffusers.models.modeling_utils"} & sys.modules.keys():
        return
    classes: set[type] = set()
    waiting: list[type] = [nn.Module]
    while waiting:
        subclasses: set[type] = set(type.__subclasses__(waiting.pop())) - classes
        classes |= subclasses
        waiting += subclasses
    objects = gc.get_objects()
    # By exact type: isinstance() would wake every lazy proxy in the process.
    for module in compress(objects, map(set(map(id, classes)).__contains__, map(id, map(type, objects)))):
        if is_on(module):
            state.catch_up(module)
