"""Finish a model that was filled by hand at its first forward, and refuse the unfilled tensors that this reads."""

from __future__ import annotations

import copy
import sys
from typing import Any

import torch
from torch import nn

from loadguard.core.call_stack import constructors_running, running_calls
from loadguard.core.loading import forward_check
from loadguard.core.loading.allowances import refuse_unfilled
from loadguard.core.loading.first_use import Uses
from loadguard.core.loading.repair import FIRST_FORWARD, Repair
from loadguard.core.model.postponed import is_postponed
from loadguard.core.model.slots import PARAMETER, Slot, all_modules, slots
from loadguard.core.model.unfilled import recipe_of, unfilled_slots
from loadguard.core.recording.meta_aware import branches_on_meta
from loadguard.core.recording.torch_calls import tensors_in
from loadguard.core.tensors import plain_torch, runs_eagerly, storage_of, under_meta, unobserved
from loadguard.patches.arguments import Args, Function, Kwargs


def _check(module: nn.Module) -> None:
    calls = running_calls()
    with unobserved():
        inputs = tensors_in([arguments for _, arguments in calls])
        has_no_values = any(tensor.is_meta or type(tensor).__name__ == "FakeTensor" for tensor in inputs)
    if has_no_values or under_meta() or constructors_running():
        return  # counting shapes or FLOPs
    if torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing():
        return  # a CUDA graph cannot hold the read of a marker
    running = [outer for outer, _ in calls]
    owner = forward_check.owners_in_doubt.get(id(module))
    if owner is not None and not any(outer is owner for outer in running):
        _refuse_in_doubt(owner)
    root = next((outer for outer in running if id(outer) in forward_check.checked), None)
    if root is None or not _check_own(module, root):
        around = (outer for outer in reversed(running) if any(module is m for m in all_modules(outer)))
        _check_whole(module, next(around, module) if root is None else module)


forward_check.checks[:] = [_check]


def _check_whole(module: nn.Module, root: nn.Module) -> None:
    with plain_torch():
        held = slots(root, attributes=False)
        weights = [slot.tensor for slot in held if slot.kind == PARAMETER]
        shards = [weight for weight in weights if storage_of(weight) is None and hasattr(weight, "placements")]
        # A shard need not hold a marker. Its module may find one in the gathered weight.
        unseen = [m for m in all_modules(root) if m is not module and forward_check.is_watched(m)] if shards else []
    # Each rank would draw its own values, after the wrapper that makes them agree has done so.
    is_alone = not (torch.distributed.is_available() and torch.distributed.is_initialized())
    is_alone = is_alone or torch.distributed.get_world_size() == 1
    unfilled = Repair(root, FIRST_FORWARD._replace(initialises=is_postponed) if is_alone else FIRST_FORWARD).finish()
    with plain_torch():
        empty = {id(slot.tensor) for slot in unfilled if not slot.tensor.is_meta}
        if shards and empty and all(id(shard) in empty or not shard.to_local().numel() for shard in shards):
            refuse_unfilled(unfilled, type(root).__name__)  # a forgotten load: before any collective
        is_on_meta = all(weight.is_meta for weight in weights)
    for inner in unseen:
        forward_check.watch_once_more(inner)
    if unfilled or unseen:
        forward_check.checked[id(root)] = root
        _follow(module, root, unfilled, checks_again=is_on_meta, was_whole=not unfilled)


def _check_own(module: nn.Module, root: nn.Module) -> bool:
    """The cheap check, for a model that has had the whole one. False if the module has something to restore."""
    with plain_torch():
        own = slots(module, recurse=False)
        forward_check.find_copied_markers(own)
        unfilled = unfilled_slots(module, own)
        is_restorable = any(slot.kind != PARAMETER and recipe_of(slot) for slot in unfilled)
        if is_restorable and not all(weight.is_meta for weight in root.parameters()):
            return False
    if unfilled:
        _follow(module, root, unfilled)
    else:
        forward_check.unwatch(module)
    return True


def _follow(module: nn.Module, root: nn.Module, unfilled: list[Slot], **then: bool) -> None:
    """Refuse a read of these tensors until the running call of `module` ends."""

    def refuse(error: Exception | None) -> None:
        with plain_torch():
            named = {id(slot.tensor): slot for slot in unfilled}
            now = unfilled_slots(root, slots(root))
            ours = {id(slot.tensor) for slot in now}
            refuse_unfilled([*now, *(s for key, s in named.items() if key not in ours)], type(root).__name__, error)

    @runs_eagerly
    def end(*_: Any) -> None:
        uses.close()
        if then.get("checks_again") or sys.exc_info()[0] is not None:
            forward_check.checked.pop(id(root), None)
        if then.pop("was_whole", False) and sys.exc_info()[0] is None:
            forward_check.watch(root, [])
        # After an error torch is iterating over the hooks, which only lets the last one go.
        for handle in handles:  # empty if another thread's call ends while this one registers
            if sys.exc_info()[0] is None or list(module._forward_hooks)[-1:] == [handle.id]:
                handle.remove()

    uses = Uses((slot.tensor for slot in unfilled), refuse)
    handles: list[Any] = []
    handles.append(module.register_forward_hook(end, always_call=True))


def _refuse_in_doubt(owner: nn.Module) -> None:
    """A part runs outside a call of `owner`, as from its `encode()`, where no read of what it has lost is seen."""
    methods = (m for cls in type(owner).__mro__[:-2] for name, m in vars(cls).items() if name != "__init__")
    if any(branches_on_meta(method.__code__) for method in methods if hasattr(method, "__code__")):
        return  # it may fill its tensors when it needs them
    with plain_torch():
        lost = list(filter(forward_check.is_in_doubt, unfilled_slots(owner, slots(owner, recurse=False))))
        if lost and not all(weight.is_meta for weight in owner.parameters()):
            refuse_unfilled(lost, type(owner).__name__)


def reduce_ex(self: nn.Module, protocol: int) -> Any:
    """A pickle has no hook of ours. A copy is as unfilled as the original, and keeps it."""
    reduced = super(nn.Module, self).__reduce_ex__(protocol)
    if not self.__dict__.get("_forward_pre_hooks") or sys._getframe(1).f_globals is vars(copy):
        return reduced
    if not (isinstance(reduced, tuple) and forward_check.is_watched(self)):
        return reduced
    # The state is the third item, or for a module with a `__reduce__` of its own one of the arguments.
    return reduced[0], tuple(map(_without_check, reduced[1])), *map(_without_check, reduced[2:])


def _without_check(state: Any) -> Any:
    if not (isinstance(state, dict) and "_forward_pre_hooks" in state):
        return state
    return {**state, "_forward_pre_hooks": forward_check.hooks_without_check(state["_forward_pre_hooks"])}


def compile_frame(wrapped: Function, _: None, args: Args, kwargs: Kwargs) -> Any:
    """Take the hooks off models that were filled in place. The compiler would specialise on each module with one."""
    for model in list(forward_check.watched.values()):
        with plain_torch():
            held = slots(model)
            forward_check.find_copied_markers(held)
            if not unfilled_slots(model, held):
                forward_check.watch(model, [])
    return wrapped(*args, **kwargs)


def script(wrapped: Function, _: None, args: Args, kwargs: Kwargs) -> Any:
    model = args[0] if args else kwargs["nn_module"]
    if forward_check.may_be_unfilled(model):
        forward_check.watch(model, [])  # TorchScript would try to compile the hook
    return wrapped(*args, **kwargs)
