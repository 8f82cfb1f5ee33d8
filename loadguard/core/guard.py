"""The check at the first forward, for holes that might still have been filled after the load."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn

from loadguard.core.holes import find_holes, hole_findings
from loadguard.core.repair import mend
from loadguard.core.slots import (
    ATTRIBUTE,
    NON_PARAMETERS,
    PARAMETER,
    Slot,
    all_modules,
    modules,
    slots,
)
from loadguard.core.stack import constructors_running, running_calls
from loadguard.core.tensors import plain_torch, storage_of, storages_of, under_meta
from loadguard.core.ties import retied
from loadguard.report import Finding, LoadError, log_repairs

enabled: object = False  # the switch of the patch, which its hooks outlive
_COMPILER_PASSES_MODULES = bool(torch.__version__ >= "2.13")


class _Lease:
    """Keeps the guard on a module. The holes own it, so the guard goes with them, whoever replaces them."""

    __slots__ = ("hooks", "key", "tensor_id")

    def __init__(self, module: nn.Module, key: str | None, tensor_id: int = 0) -> None:
        self.hooks = module._forward_pre_hooks
        self.key = key  # of the tensor that this lease is for
        self.tensor_id = tensor_id
        self.hooks[id(self)] = check_first_forward

    def __del__(self) -> None:
        self.hooks.pop(id(self), None)


def _hand_to(tensor: Tensor, *leases: _Lease) -> None:
    for _, storage in storages_of(tensor):
        storage._loadguard_leases = (*getattr(storage, "_loadguard_leases", ()), *leases)


def watch(module: nn.Module, key: str, hole: Tensor) -> None:
    """Guard a module for as long as `hole` is one."""
    for _, storage in storages_of(hole):
        leases = getattr(storage, "_loadguard_leases", ())
        if not (leases and any(old.key == key and id(old) in module._forward_pre_hooks for old in leases)):
            storage._loadguard_leases = (*leases, _Lease(module, key, id(hole)))


def watch_each(holes: list[Slot]) -> None:
    """Guard the modules that hold `holes`."""
    for slot in holes if enabled else ():
        watch(slot.module, slot.key, slot.tensor)


def _leases_for(hole: Tensor) -> list[_Lease]:
    """One for each place that this very tensor, and not just a view of its storage, was put in."""
    return [lease for lease in getattr(storage_of(hole), "_loadguard_leases", ()) if lease.tensor_id == id(hole)]


def was_registered(hole: Tensor) -> bool:
    """Whether its storage is or once was that of a parameter or buffer."""
    return hasattr(storage_of(hole), "_loadguard_leases")


def is_in_several_places(hole: Tensor) -> bool:
    return len(_leases_for(hole)) > 1


def pass_on(old: Tensor, new: Tensor) -> None:
    """Keep guarding a hole that was cast or moved."""
    for _, storage in storages_of(old):
        if storage is not storage_of(new):
            _hand_to(new, *getattr(storage, "_loadguard_leases", ()))


def arm(model: nn.Module, holes: list[Slot]) -> None:
    """Guard `model` and each module that holds or gathers one of `holes`, and no other module in it."""
    for module in all_modules(model):
        if module._forward_pre_hooks:
            _disarm(module)
    if not (holes and enabled):
        return
    _precede_gathering(model, [slot for slot in holes if storage_of(slot.tensor) is None and not slot.tensor.is_meta])
    whole_model = _Lease(model, None)
    for slot in holes:
        for _, storage in storages_of(slot.tensor):
            leases = getattr(storage, "_loadguard_leases", ())
            storage._loadguard_leases = tuple(lease for lease in leases if id(lease) in lease.hooks)
        _hand_to(slot.tensor, whole_model)
    watch_each(holes)


def _precede_gathering(model: nn.Module, shards: list[Slot]) -> None:
    """Check unfilled shards ahead of the hooks that swap them for gathered copies, and so before any collective."""
    for prefix, module in modules(model) if shards else ():
        if module._forward_pre_hooks:
            lease = _Lease(module, None)
            lease.hooks.move_to_end(id(lease), last=False)
            for slot in shards:
                if slot.name.startswith(prefix):
                    _hand_to(slot.tensor, lease)


def _disarm(module: nn.Module) -> None:
    for key in [key for key, hook in module._forward_pre_hooks.items() if hook is check_first_forward]:
        module._forward_pre_hooks.pop(key, None)


def release_if_whole(model: nn.Module) -> None:
    """Drop the guard of a model that the user has filled in place, before it is pickled."""
    if check_first_forward in vars(model).get("_forward_pre_hooks", {}).values():
        with plain_torch():
            if not find_holes(model, slots(model)):
                arm(model, [])


def check_first_forward(module: nn.Module, args: Any) -> None:
    if torch.compiler.is_compiling():
        if _COMPILER_PASSES_MODULES:
            _check_while_compiling(module)
    elif check_first_forward in module._forward_pre_hooks.values():
        _check(module)


def _check_while_compiling(module: nn.Module) -> None:
    """torch.compile runs this once, as it traces. It must see the module unchanged afterwards."""
    with plain_torch():
        holes = [slot for slot in find_holes(module, slots(module)) if not slot.tensor.is_meta]
    if holes and enabled:
        raise LoadError(hole_findings(holes, type(module).__name__))


# What torch.compiler.assume_constant_result sets. Calling that would import the whole compiler.
vars(_check_while_compiling)["_dynamo_marked_constant"] = True


def _check(module: nn.Module) -> None:
    if not enabled:
        _disarm(module)
        return
    running, inputs = running_calls()
    if (
        under_meta()
        or constructors_running()
        or any(tensor.is_meta or type(tensor).__name__ == "FakeTensor" for tensor in inputs)
    ):
        return  # counting shapes or FLOPs
    root = next((outer for outer in reversed(running) if any(module is m for m in all_modules(outer))), module)
    held, holes = catch_up(root)
    if not inputs and all(slot.tensor.is_meta for slot in held if slot.kind == PARAMETER):
        return
    if not holes:
        arm(root, [])
        return
    due = _modules_due(module)
    if any(id(slot.module) in due or not slot.tensor.is_meta for slot in _within(module, holes)):
        raise LoadError(hole_findings(holes, type(root).__name__))
    _disarm(module)
    for slot in holes:  # so that the hooks that may fetch a weight run first
        hooks = slot.module._forward_pre_hooks
        for key in [key for key, hook in hooks.items() if hook is check_first_forward]:
            hooks.move_to_end(key)


def _within(module: nn.Module, holes: list[Slot]) -> list[Slot]:
    inside = set(map(id, all_modules(module)))
    return [slot for slot in holes if id(slot.module) in inside]


def _modules_due(module: nn.Module) -> set[int]:
    """The ids of the modules in `module` that no other hook can still fetch weights for."""
    due, pending = set(), [module]
    while pending:
        inner = pending.pop()
        hooks = list(inner._forward_pre_hooks.values())
        to_run = (
            hooks[hooks.index(check_first_forward) :] if inner is module and check_first_forward in hooks else hooks
        )
        if "forward" not in vars(inner) and all(hook is check_first_forward for hook in to_run):
            due.add(id(inner))
            pending += inner.children()
    return due


def catch_up(model: nn.Module) -> tuple[list[Slot], list[Slot]]:
    """Do for a model that was loaded by hand what a guarded load does. Returns its slots, and the holes among them."""
    with plain_torch():
        repairs = _follow_parameters(model)
        held = slots(model)
        mended, holes = mend(model, held, draw=NON_PARAMETERS)
    log_repairs([repair._replace(where=type(model).__name__) for repair in repairs + mended])
    return held, holes


def _follow_parameters(model: nn.Module) -> list[Finding]:
    """Give a replaced meta parameter's successor to those that still hold it: a tied head, or an RNN's weight list."""
    parameters = {id(module._forward_pre_hooks): module._parameters for module in all_modules(model)}
    repairs = []
    for slot in find_holes(model, slots(model)):
        if isinstance(slot.tensor, nn.Parameter) and slot.tensor.is_meta:
            leases = _leases_for(slot.tensor)
            successors = (parameters.get(id(lease.hooks), {}).get(lease.key) for lease in leases)
            successor = next((new for new in successors if new is not None and not new.is_meta), None)
            if successor is None:
                continue
            if slot.kind == ATTRIBUTE:
                slot.put(successor)
            elif (type(successor), successor.shape) == (type(slot.tensor), slot.tensor.shape):
                slot.put(successor)
                repairs.append(retied(slot.name))
    return repairs
