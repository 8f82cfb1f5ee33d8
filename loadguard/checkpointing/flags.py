"""The checkpointing attributes of one module, read without `__getattr__`, which wrappers forward to another module."""

from __future__ import annotations

import functools
from typing import Any

from torch import nn
from torch.utils.checkpoint import checkpoint

from loadguard.checkpointing.source import FLAG, FUNCTION, is_hardwired_reentrant, obeys_flag, usage


def has_flag(module: nn.Module) -> bool:
    return FLAG in module.__dict__ or isinstance(getattr(type(module), FLAG, None), bool)


def is_on(module: nn.Module) -> bool:
    flag = module.__dict__.get(FLAG, getattr(type(module), FLAG, None) is True)
    return type(flag) in (bool, int, str) and bool(flag)  # anything else is an option of the user's own


def is_checkpointing(module: nn.Module) -> bool:
    return is_on(module) and obeys_flag(module)


def own_function(module: nn.Module) -> Any:
    return module.__dict__.get(FUNCTION)


def function_of(module: nn.Module) -> Any:
    """What the module's forward would find, be it on the instance or on the class."""
    return getattr(module, FUNCTION, None)


def is_reentrant(module: nn.Module) -> bool:
    """Whether the module is certain to use reentrant checkpointing."""
    if not usage(module).calls_function:
        return is_hardwired_reentrant(module)
    function = function_of(module)
    keywords = function.keywords if isinstance(function, functools.partial) else {}
    if (given := keywords.get("use_reentrant")) is not None:
        return bool(given)
    return getattr(function, "func", function) is checkpoint  # torch's default
