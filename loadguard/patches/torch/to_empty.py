"""Keep buffers, tensor attributes and ties through `to_empty`, `.to("meta")` and casts on meta."""

from __future__ import annotations

import contextlib
import functools
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from loadguard.core.loading import forward_check
from loadguard.core.loading.repair import LEAVE_EMPTY, MOVE, TO_EMPTY, Repair
from loadguard.core.model import markers, shards, untie
from loadguard.core.model.fill import deliver, mark_successor
from loadguard.core.model.slots import ATTRIBUTE, BUFFER, PARAMETER, SAVED, Slot, slots
from loadguard.core.model.ties import follow_emptied
from loadguard.core.model.unfilled import lacks_value, recipe_in, recipe_of
from loadguard.core.notes import note_of, writable_note
from loadguard.core.recording.recipe import Recipe, copy_of, record_copy, stand_in
from loadguard.core.recording.recorder import CastRecorder
from loadguard.core.tensors import META, SMALL_BYTES, is_addressable, like, names_meta, plain_torch, storage_of
from loadguard.patches.arguments import Args, Function, Kwargs
from loadguard.report import LoadError, load_error_like

# People move a model to meta to free its memory, and a quantized model keeps its weights in saved buffers.
_KEPT_SAVED_BUFFER_BYTES = 1 << 20
_NO_DATA = "Cannot copy out of meta tensor"  # which some callers look for
_is_compiling = torch.compiler.is_compiling


def to_empty(wrapped: Function, model: nn.Module, args: Args, kwargs: Kwargs) -> Any:
    device = kwargs.get("device")
    if device is None:
        device = next((slot.tensor.device for slot in slots(model, attributes=False)), META)
    empty = functools.partial(wrapped, *args, **kwargs)
    return _emptied(empty, model, torch.device(device), kwargs.get("recurse", True))


def convert(original: Function, switch: Any) -> Function:
    """`to`, `half`, `cuda` and their like. `_apply` is left alone: modules override it and inspect its argument."""

    def method(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        if _is_compiling() or not switch.on:
            return original(self, *args, **kwargs)
        first = args[0] if args else kwargs.get("device")
        if names_meta(first) or (isinstance(first, Tensor) and first.is_meta):
            return _emptied(functools.partial(original, self, *args, **kwargs), self, META, True)
        try:
            if forward_check.may_be_unfilled(self):
                return _cast(functools.partial(original, self, *args, **kwargs), self)
            return original(self, *args, **kwargs)
        except NotImplementedError as error:
            if _NO_DATA not in str(error) or not _finish_load_by_hand(self, error):
                raise
        return _cast(functools.partial(original, self, *args, **kwargs), self)

    return method


def _finish_load_by_hand(model: nn.Module, error: NotImplementedError) -> bool:
    """A move has met a meta tensor. True if the model has its weights, and is whole now."""
    if all(weight.is_meta for weight in model.parameters()):
        return False
    try:
        Repair(model, MOVE).finish()
    except LoadError as refusal:
        findings = (finding._replace(where=f"{_NO_DATA} in {finding.where}") for finding in refusal.findings)
        raise load_error_like(error, findings, refusal.advice) from error
    return not any(slot.tensor.is_meta for slot in slots(model, attributes=False))


def _cast(call: Function, model: nn.Module) -> Any:
    """Carry what is known of each unfilled tensor over to its successor."""
    with plain_torch():
        # torch gives a parameter new data in place, so an alias keeps the old.
        before = [(slot, slot.tensor.detach()) for slot in slots(model, attributes=False) if lacks_value(slot.tensor)]
        is_recorded = any(old.is_meta and slot.kind != PARAMETER for slot, old in before)
    with CastRecorder() if is_recorded else contextlib.nullcontext():
        result = call()
    with plain_torch():
        for slot, old in before:
            new = slot.now().tensor
            if not new.is_meta:
                markers.carry_over(old, new)
                continue
            _carry_recipe(slot.holding(old), new)
            if (note := note_of(shards.local_of(old))).places or note.doubt:
                forward_check.watch_registered(slot.module, slot.key, new)
    return result


def _carry_recipe(old: Slot, new: Tensor) -> None:
    """For a cast on meta that no recorder has seen."""
    was, now = shards.local_of(old.tensor), shards.local_of(new)
    if storage_of(now) is None or storage_of(now) is storage_of(was):
        return
    recipe = recipe_in(old.tensor) if old.tensor.is_meta and old.tensor.shape == new.shape else None
    if shards.is_shard(new):
        if recipe is not None:
            recipe = copy_of(recipe, whole := torch.empty(recipe.shape, dtype=new.dtype, device=META), whole.nbytes)
        shards.note_whole(new, recipe)
    elif recipe is not None and note_of(new).token is None:
        record_copy(recipe, new)
    writable_note(storage_of(now)).doubt = note_of(was).doubt


def _emptied(empty: Function, model: nn.Module, device: torch.device, recurse: bool) -> Any:
    is_meta = device.type == "meta"
    repair = Repair(model, LEAVE_EMPTY if is_meta else TO_EMPTY, device=device, recurse=recurse)
    with plain_torch():
        # A buffer that is a view of a weight comes back with that weight.
        views = {view.name for view in repair.ties.views}
        kept = [slot.now() for slot in repair.before if slot.kind != PARAMETER and slot.name not in views]
        # torch may change a parameter in place, so an alias keeps the old.
        weights = (slot.now() for slot in repair.before if slot.kind == PARAMETER and not is_lazy(slot.now().tensor))
        unfilled = {s.name: s.holding(s.tensor.detach()) for s in weights if lacks_value(s.tensor)}
    result = empty()
    with plain_torch():
        for slot in repair.before:
            if (slot.kind == PARAMETER or slot.name in views) and slot.kind != ATTRIBUTE:
                if slot.name not in unfilled:
                    markers.mark(slot.now().tensor)
                elif is_meta:
                    _carry_recipe(unfilled.pop(slot.name), slot.now().tensor)
                else:
                    mark_successor(unfilled.pop(slot.name), slot.now().tensor)
        successors: dict[int, Tensor] = {}
        copies: dict[int, Any] = {}
        for old in (slot for slot in kept if slot.kind != ATTRIBUTE):
            if id(old.tensor) not in successors:
                successors[id(old.tensor)] = _successor(old, old.now().tensor, copies)
            old.put(successors[id(old.tensor)])
        for old in (slot for slot in kept if slot.kind == ATTRIBUTE and id(storage_of(slot.tensor)) in copies):
            old.put(successors[id(old.tensor)] if id(old.tensor) in successors else _view_of_copy(old.tensor, copies))
        if not is_meta:
            untie.remember(slot for slot in repair.ties.members.values() if slot.kind in SAVED)
            untie.remember(follow_emptied(repair.before))
    repair.finish()
    return result


def _successor(slot: Slot, new: Tensor, copies: dict[int, Any]) -> Tensor:
    """What should stand in the place of a buffer, where torch has put the empty tensor `new`."""
    old, storage = slot.tensor, storage_of(slot.tensor)
    # torch gives an expanded tensor dense memory, which can be written to.
    is_expanded = storage is not None and any(
        n > 1 and not step for n, step in zip(old.shape, old.stride(), strict=True)
    )
    if lacks_value(old):
        recipe = recipe_of(slot)
        if (
            old.is_meta
            and old.dtype == new.dtype
            and (new.is_meta or (recipe and not (recipe.is_drawn or is_expanded)))
        ):
            return old  # with its recipe, and the storage that it may share
        if old.is_meta and new.is_meta and recipe is not None:
            _carry_recipe(slot, new)
            return new
        # What cannot be marked stays on meta, where it is still seen to have no value.
        return new if mark_successor(slot, new) or slot.kind == BUFFER or not (new.numel() and recipe) else old
    if new.is_meta:
        is_dropped = storage is None or (slot.kind == BUFFER and old.nbytes > _KEPT_SAVED_BUFFER_BYTES)
        return new if is_dropped else stand_in(old.to(new.dtype))
    # The caller may have handed in a constant, which a load must not write to.
    if storage is None:
        return old.to(new.device, copy=True)
    if is_expanded or storage.nbytes() > SMALL_BYTES or not (is_addressable(old.device) and is_addressable(new.device)):
        return deliver(new, old)
    if id(storage) not in copies:
        as_bytes = torch.empty(0, dtype=torch.uint8, device=old.device).set_(storage)
        copies[id(storage)] = as_bytes.to(new.device, copy=True).untyped_storage()
    return _view_of_copy(old, copies)


def _view_of_copy(old: Tensor, copies: dict[int, Any]) -> Tensor:
    return like(old, Recipe(old, 0, 0, None).view(copies[id(storage_of(old))]))
