"""The common case of `load_state_dict(assign=True)`, without its overhead.

torch filters the whole state dict once per child module and sets each tensor through `__setattr__`. That takes a third
of a meta load, and grows with the square of the number of experts or layers.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from types import FunctionType, MethodType
from typing import Any

import torch
from torch import Tensor, nn

from loadguard.core import swaps
from loadguard.core.slots import PARAMETER, SAVED, Slot, all_modules

_TORCH = nn.modules.module
_STEPS = ("_load_from_state_dict", "set_extra_state", "__setattr__", "register_parameter", "register_buffer")


def assign_all(model: nn.Module, held: list[Slot], state: Mapping[str, Any]) -> list[Slot] | None:
    """Assign every tensor and return `held` as it is then. None, with nothing changed, if torch has more to do."""
    saved = [slot for slot in held if slot.kind in SAVED]
    if len(saved) != len(state) or not all(_fits(slot.tensor, state.get(slot.name)) for slot in saved):
        return None
    if not _only_assigns(all_modules(model)):
        return None
    assigned = []
    for slot in held:
        name, old, kind, module, key, path = slot
        if kind in SAVED:
            slot = Slot(name, _assign(module, key, old, state[name], kind == PARAMETER), kind, module, key, path)
        assigned.append(slot)
    return assigned


def assign_one(module: nn.Module, key: str, value: Any) -> bool:
    """Assign one tensor of a module that has no children. False, with nothing changed, if torch has more to do."""
    is_parameter = key in module._parameters
    old = (module._parameters if is_parameter else module._buffers).get(key)
    if module._modules or not (_fits(old, value) and _only_assigns([module])):
        return False
    _assign(module, key, old, value, is_parameter)
    return True


def _assign(module: nn.Module, key: str, old: Tensor, value: Tensor, is_parameter: bool) -> Tensor:
    new = Tensor._make_subclass(nn.Parameter, value, old.requires_grad) if is_parameter else value
    (module._parameters if is_parameter else module._buffers)[key] = new
    return new


def _fits(old: Any, value: Any) -> bool:
    if type(value) is not Tensor or type(old) not in (Tensor, nn.Parameter):
        return False
    return bool(value.shape == old.shape and (value.is_floating_point() or not old.requires_grad))


def _only_assigns(candidates: Iterable[nn.Module]) -> bool:
    """Whether no hook, override or setting has a say in how a tensor is set."""
    if (
        _TORCH._global_parameter_registration_hooks
        or _TORCH._global_buffer_registration_hooks
        or torch.__future__.get_swap_module_params_on_conversion()
        or swaps.is_swapped(swaps.REGISTER_PARAMETER)
        or not is_torchs_own(nn.Module._load_from_state_dict)
    ):
        return False
    classes = set()
    for module in candidates:
        own = vars(module)
        if own["_load_state_dict_pre_hooks"] or own["_load_state_dict_post_hooks"] or "_load_from_state_dict" in own:
            return False
        classes.add(type(module))
    return all(getattr(kind, step) is getattr(nn.Module, step) for kind in classes for step in _STEPS)


def is_torchs_own(method: Any) -> bool:
    """False for someone else's wrapper, which must get its call."""
    function = method.__func__ if type(method) is MethodType else method
    return type(function) is FunctionType and function.__code__.co_filename == _TORCH.__file__
