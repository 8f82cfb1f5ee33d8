"""The common cases of putting tensors into a module that was built on meta, without torch's overhead.

`load_state_dict` filters the whole state dict once per child module and sets each tensor through `__setattr__`. That
takes a third of a meta load, and grows with the square of the number of experts or layers.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from operator import attrgetter
from types import FunctionType, MethodType
from typing import Any

import torch
from torch import Tensor, nn

from loadguard import gates
from loadguard.core import per_thread
from loadguard.core.model.slots import PARAMETER, SAVED, Slot

_TORCH = nn.modules.module
_steps_of = attrgetter(
    "_load_from_state_dict", "set_extra_state", "__setattr__", "register_parameter", "register_buffer"
)


def may_stand_in_for(method: Any) -> bool:
    """False on an untested torch, and for someone else's wrapper, which must get its call."""
    function = method.__func__ if type(method) is MethodType else method
    is_torchs = type(function) is FunctionType and function.__code__.co_filename == _TORCH.__file__
    return is_torchs and gates.takes_shortcuts("torch")


def load_all(load: Any, modules: list[nn.Module], held: list[Slot], state: Mapping[str, Any], *, assign: bool) -> bool:
    """Load a state dict that has just the saved tensors of `held`. False if torch has more to do or to say."""
    saved = [(slot, slot.current(), state.get(slot.name)) for slot in held if slot.kind in SAVED]
    if len(saved) != len(state) or not (may_stand_in_for(load) and only_assigns(modules)):
        return False
    if not all(_fits(old, value) and (assign or not old.is_meta) for _, old, value in saved):
        return False
    if assign:
        saved.reverse()
        while saved:  # each old tensor is freed as it is replaced
            slot, old, value = saved.pop()
            _assign(slot.module, slot.key, old, value, slot.kind == PARAMETER)
        return True
    try:
        with torch.no_grad():
            for _, old, value in saved:
                old.copy_(value)
    except RuntimeError:  # torch will meet it again, and say which key it is
        return False
    return True


def add_parameter(module: nn.Module, name: str, parameter: Any) -> bool:
    """Register an ordinary parameter under a new name. False, with nothing changed, if torch has more to do."""
    own, kind = module.__dict__, type(module)
    if type(parameter) is not nn.Parameter or parameter.grad_fn or _TORCH._global_parameter_registration_hooks:
        return False
    if not (type(name) is str and name.isidentifier() and "_modules" in own):
        return False
    # torch asks `hasattr`, which formats and raises an error each time.
    is_taken = name in own or name in own["_buffers"] or name in own["_modules"] or hasattr(kind, name)
    if is_taken or kind.__getattr__ is not nn.Module.__getattr__:
        return False
    own["_parameters"][name] = parameter
    return True


def assign_one(module: nn.Module, key: str, value: Any) -> bool:
    """Assign one ordinary tensor past all hooks. False, with nothing changed, if it is not one or does not fit."""
    is_parameter = key in module._parameters
    old = (module._parameters if is_parameter else module._buffers).get(key)
    if not _fits(old, value):
        return False
    _assign(module, key, old, value, is_parameter)
    return True


def _assign(module: nn.Module, key: str, old: Tensor, value: Tensor, is_parameter: bool) -> Tensor:
    new = Tensor._make_subclass(nn.Parameter, value, old.requires_grad) if is_parameter else value
    (module._parameters if is_parameter else module._buffers)[key] = new
    return new


def _fits(old: Any, value: Any) -> bool:
    if type(value) is not Tensor or value.is_meta or type(old) not in (Tensor, nn.Parameter):
        return False
    return bool(value.shape == old.shape and (value.is_floating_point() or not old.requires_grad))


def only_assigns(candidates: Iterable[nn.Module]) -> bool:
    """Whether no hook, override or setting has a say in how a tensor is set."""
    if (
        _TORCH._global_parameter_registration_hooks
        or _TORCH._global_buffer_registration_hooks
        or torch.__future__.get_swap_module_params_on_conversion()
        or per_thread.is_replaced(per_thread.REGISTER_PARAMETER)
        or not may_stand_in_for(nn.Module._load_from_state_dict)
    ):
        return False
    classes = set()
    for module in candidates:
        own = vars(module)
        if own["_load_state_dict_pre_hooks"] or own["_load_state_dict_post_hooks"] or "_load_from_state_dict" in own:
            return False
        classes.add(type(module))
    return all(_steps_of(kind) == _steps_of(nn.Module) for kind in classes)
