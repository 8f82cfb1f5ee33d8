"""Lightning's `init_module(empty_init=True)` skips `torch.nn.init`. What no load fills is initialised after all."""

from __future__ import annotations

import threading
from collections.abc import Callable
from typing import Any

from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from loadguard.core.loading import forward_check
from loadguard.core.model import markers, postponed
from loadguard.core.model.slots import children_of, slots
from loadguard.core.recording.recipe import forget
from loadguard.core.recording.recorder import FILLS, INSPECTIONS
from loadguard.core.recording.torch_calls import COPIES, name_of, sets_data, template_of, tensors_in
from loadguard.core.tensors import plain_torch, storage_of, unobserved
from loadguard.wrapping import Switch

_OVERWRITES = FILLS | {"copy_"}
_NO_READS = INSPECTIONS | {"register_hook", "untyped_storage", "data_ptr", "_has_compatible_shallow_copy_type"}

_entered: dict[int, list[tuple[dict[int, nn.Module], list[Any]]]] = {}  # by mode: the modules built, and the hooks


def torch_function(original: Callable[..., Any], switch: Switch) -> Callable[..., Any]:
    def __torch_function__(self: Any, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = name_of(func), kwargs or {}
        if not (switch.on and self.enabled) or name in _NO_READS or sets_data(func):
            return original(self, func, types, args, kwargs)
        if getattr(func, "__module__", None) == "torch.nn.init":
            _skip(func, args, kwargs)
            return original(self, func, types, args, kwargs)
        with unobserved():
            operands = (tensor for tensor in tensors_in((args, kwargs)) if tensor is not template_of(func, args))
            waiting = list(filter(postponed.awaits_initialiser, operands))
        if not waiting:
            return original(self, func, types, args, kwargs)
        with plain_torch():
            is_whole = bool(args) and waiting[0] is args[0] and postponed.is_whole(args[0])
            if is_whole and name in _OVERWRITES:
                markers.unmark(args[0])
            is_copy = is_whole and name in COPIES and args[0].is_floating_point()
            for tensor in waiting[is_copy:]:
                postponed.catch_up(tensor)
        result = original(self, func, types, args, kwargs)
        if is_copy and isinstance(result, Tensor) and result is not args[0]:
            with plain_torch():
                markers.carry_over(args[0], result)
        return result

    return __torch_function__


def _skip(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    tensor = args[0] if args else kwargs["tensor"]
    with plain_torch():
        if tensor.is_meta:
            forget(storage_of(tensor))
        elif storage_of(tensor) is not None and tensor.numel():
            postponed.postpone(func, tensor, args, {**kwargs, "generator": None} if "generator" in kwargs else kwargs)


def enter(self: Any) -> Any:
    """Note the modules that this thread builds. Nothing else leads from a tensor to its module."""
    thread, built = threading.get_ident(), {}

    def note(module: nn.Module, name: str, member: Any) -> None:
        if threading.get_ident() == thread:
            built[id(module)] = module

    hooks = nn.modules.module
    registers = hooks.register_module_parameter_registration_hook, hooks.register_module_module_registration_hook
    _entered.setdefault(id(self), []).append((built, [register(note) for register in registers if self.enabled]))
    return TorchFunctionMode.__enter__(self)


def leave(self: Any, *error: Any) -> None:
    TorchFunctionMode.__exit__(self, *error)
    built, handles = _entered[id(self)].pop() if id(self) in _entered else ({}, [])
    if not _entered.get(id(self)):
        _entered.pop(id(self), None)
    for handle in handles:
        handle.remove()
    inner = {id(child) for module in built.values() for child in children_of(module)}
    with plain_torch():
        for root in (module for key, module in built.items() if key not in inner and error[0] is None):
            waiting = [
                slot for slot in slots(root) if postponed.is_postponed(slot) and markers.is_unfilled(slot.tensor)
            ]
            if waiting:
                forward_check.watch(root, waiting)
