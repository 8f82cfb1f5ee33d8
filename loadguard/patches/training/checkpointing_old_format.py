"""Overrides in the old form, `_set_gradient_checkpointing(module, value)`, work and get the options given to enable."""

from __future__ import annotations

import contextlib
import functools
import inspect
from collections.abc import Callable
from typing import Any

from torch import nn

from loadguard.checkpointing.default_function import DEFAULT, is_default
from loadguard.checkpointing.flags import is_on, own_function
from loadguard.checkpointing.source import FLAG, FUNCTION, is_whole_layer, usage
from loadguard.core.per_thread import attribute_on
from loadguard.wrapping import Switch

_SETTER = "_set_gradient_checkpointing"


def transformers_enable(original: Callable[..., Any], switch: Switch) -> Callable[..., Any]:
    def enable(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        # transformers does call the old form, which is enough for a model that never asks for the function.
        if not (switch.on and _is_old_format(self) and any(usage(m).calls_function for m in self.modules())):
            return original(self, *args, **kwargs)
        with _adapted(self, has_options=any((*args, *kwargs.values()))):
            return original(self, *args, **kwargs)

    return enable


def diffusers_switch(wrapped: Callable[..., Any], instance: nn.Module, args: Any, kwargs: Any) -> Any:
    with _adapted(instance, has_options=True) if _is_old_format(instance) else contextlib.nullcontext():
        return wrapped(*args, **kwargs)


def inherited_setter(wrapped: Callable[..., Any], instance: nn.Module, args: Any, kwargs: Any) -> Any:
    """An old override may pass `(module, value)` on to `super()`, which would take the module for `enable`."""
    if not isinstance(args[0] if args else kwargs.get("module"), nn.Module):
        return wrapped(*args, **kwargs)
    return _set_flag(*args, **kwargs)


def _set_flag(module: nn.Module, value: bool = False) -> None:
    if hasattr(module, FLAG):
        setattr(module, FLAG, value)


def _is_old_format(model: nn.Module) -> bool:
    return "value" in inspect.signature(getattr(model, _SETTER)).parameters


def _adapted(model: nn.Module, *, has_options: bool) -> contextlib.AbstractContextManager[None]:
    """Show the library a setter of the new form for one call, so that it builds the function as it always does."""
    override = getattr(model, _SETTER)

    def setter(enable: bool = True, gradient_checkpointing_func: Any = None, every_n_layers: int = 1) -> None:
        before = {id(module): own_function(module) for module in model.modules()}
        model.apply(functools.partial(override, value=enable))
        if not enable:
            return
        flagged = [module for module in model.modules() if is_on(module)]
        for module in flagged:
            function = own_function(module)
            if function is before.get(id(module)) or is_default(function):  # else the override chose its own
                # Without options, transformers 4 would choose the reentrant form.
                module.__dict__[FUNCTION] = gradient_checkpointing_func if has_options else DEFAULT
        for index, layer in enumerate(filter(is_whole_layer, flagged)):
            if index % every_n_layers:
                setattr(layer, FLAG, False)

    return attribute_on(model, _SETTER, setter)
