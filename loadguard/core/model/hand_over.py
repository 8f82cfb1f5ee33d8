"""The attributes and gradient hooks of a meta parameter, given to the parameter that takes its place."""

from __future__ import annotations

import contextlib
import dis
import functools
import weakref
from collections.abc import Iterable
from types import FunctionType
from typing import Any

import torch
from torch import Tensor, nn

from loadguard.core.model.slots import PARAMETER, Slot
from loadguard.core.tensors import storage_of

_HOOK_TABLES = ("_backward_hooks", "_post_accumulate_grad_hooks")
_ABOUT_THE_TENSOR = frozenset({"_is_hf_initialized", "_is_param"})  # and not about its role in the model
_IGNORED_INSTRUCTIONS = ("LOAD_FAST", "COPY_FREE_VARS", "RESUME", "PUSH_NULL")


def hand_over_all(before: Iterable[Slot]) -> None:
    """For the slots as they were before a load, in which only the meta parameters are still held."""
    for slot in before:
        if (old := slot.tensor) is None or slot.kind != PARAMETER:
            continue
        if old.__dict__ or old._backward_hooks or old._post_accumulate_grad_hooks:
            hand_over(old, slot.current())


def hand_over(old: Tensor, new: Tensor | None) -> None:
    """What `new` has of its own stays: it may be the parameter of another model, or a quantizer's."""
    if new is old or not isinstance(new, nn.Parameter) or storage_of(old) is None:
        return
    for name, value in vars(old).items() if type(old) in (nn.Parameter, type(new)) else ():
        has_no_value = isinstance(value, Tensor) and value.is_meta
        if not (has_no_value or name in _ABOUT_THE_TENSOR or hasattr(new, name)):
            vars(new)[name] = value
    for table in _HOOK_TABLES:
        if (hooks := getattr(old, table)) and not getattr(new, table):
            setattr(new, table, _giving_way(hooks))


def swapped(old: Tensor, new: Tensor) -> Tensor:
    """`old` with the contents of `new`, or `new` if a view or a weak reference holds on to `old`."""
    try:
        torch.utils.swap_tensors(old, new)
    except RuntimeError:
        return new
    for table in _HOOK_TABLES:  # or no hook would run, not even one that is registered later
        if (hooks := getattr(old, table)) is not None:
            setattr(old, table, _giving_way(hooks))
    return old


def _giving_way(hooks: dict[int, Any]) -> dict[int, Any]:
    """The same table, so that its handles still work. A program may know that a load loses hooks, and add them anew."""
    for key, hook in list(hooks.items()):
        if not isinstance(hook, _HandedOver):
            hooks[key] = _HandedOver(hook, hooks)
    return hooks


class _HandedOver:
    """Runs a hook, unless the same one has been registered since."""

    def __init__(self, hook: Any, table: dict[int, Any]) -> None:
        functools.update_wrapper(self, hook)
        self._hook, self._table = hook, weakref.ref(table)
        self._is_repeated_by: dict[int, bool] = {}  # by key in the table

    def __call__(self, tensor: Tensor) -> Any:
        later = {key: hook for key, hook in (self._table() or {}).items() if not isinstance(hook, _HandedOver)}
        for key in later.keys() - self._is_repeated_by.keys():
            self._is_repeated_by[key] = _are_alike(_function_of(self._hook), _function_of(later[key]))
        return None if any(map(self._is_repeated_by.get, later)) else self._hook(tensor)


def _function_of(hook: Any) -> Any:
    while isinstance(hook, functools.partial):
        hook = hook.func
    return getattr(hook, "__func__", hook)


def _are_alike(one: Any, other: Any) -> bool:
    if type(one) is type(other) is FunctionType:
        return one.__code__ is other.__code__ or _instructions(one) == _instructions(other)
    return type(one) is type(other) and getattr(one, "__name__", "") == getattr(other, "__name__", "")


def _instructions(function: FunctionType) -> list[Any]:
    """With values in place of variables, so that `lambda grad: grad * self.mask` is `lambda g: g * model.mask`."""
    variables = dict(function.__globals__)
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # an empty cell
            variables[name] = cell.cell_contents
    found: list[Any] = []
    for step in dis.get_instructions(function):
        if step.opname in ("LOAD_DEREF", "LOAD_GLOBAL", "LOAD_CONST", "LOAD_SMALL_INT"):
            value = variables.get(step.argval) if step.opname in ("LOAD_DEREF", "LOAD_GLOBAL") else step.argval
            found.append(repr(value) if type(value) in (int, float, str) else isinstance(value, Tensor) or id(value))
        elif not step.opname.startswith(_IGNORED_INSTRUCTIONS):
            found.append((step.opname, None if step.opcode in dis.hasjrel else step.argval))
    return found
