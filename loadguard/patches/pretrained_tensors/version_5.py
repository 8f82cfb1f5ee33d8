"""transformers 5 reads the checkpoint, replaces every other tensor by uninitialised memory, and then initialises."""

from __future__ import annotations

from typing import Any

from torch import nn

from loadguard.core import canary, load
from loadguard.core.holes import is_intended
from loadguard.core.log import Ref, ref_of, version_of
from loadguard.core.repair import device_finder, fill
from loadguard.core.slots import ATTRIBUTE, SAVED, Slot, parameter_at, slots
from loadguard.core.subject import Subject, place_of
from loadguard.core.tensors import plain_torch, same_values, storage_of
from loadguard.core.ties import retied
from loadguard.patches import _transformers
from loadguard.patches._calls import Args, Function, Kwargs, named
from loadguard.patches.pretrained_tensors.subject import Pretrained, subject_of
from loadguard.report import Finding

# What nn.Buffer sets. transformers' replacement lacks them, so assigning it to a module makes a plain attribute.
_BUFFER_FLAGS = frozenset({"_is_buffer", "persistent"})


def load_5(wrapped: Function, _: type, args: Args, kwargs: Kwargs) -> Any:
    running = load.current()
    if running is None or running.subjects:  # an adapter comes this way too
        return wrapped(*args, **kwargs)
    call = named(wrapped, args, kwargs)
    model = call["model"]
    subject = Pretrained(running, model, call["load_config"].device_map)
    result = subject.read(wrapped, args, kwargs)
    outcome = result[0] if isinstance(result, tuple) else result
    missing = outcome.missing_keys
    _settle_saved_twice(model, missing, {name for name, *_ in outcome.mismatched_keys})
    declared = {*model.all_tied_weights_keys, *model.all_tied_weights_keys.values()}
    made_by_hand = [group for group in subject.ties.groups if declared.isdisjoint(group) and set(group) - missing]
    if made_by_hand:
        with plain_torch():
            names = {name for group in made_by_hand for name in group}
            load.note_repairs(
                model, subject.ties.retie([slot.now() for slot in subject.ties.members if slot.name in names])
            )
        missing -= names
    return result


def _settle_saved_twice(model: Any, missing: set[str], resized: set[str]) -> None:
    """Decide the declared ties that have a key for each name, where transformers cannot."""
    for copy, source in list(model.all_tied_weights_keys.items()):
        if copy in missing or source in missing:
            continue
        first, second = parameter_at(model, copy), parameter_at(model, source)
        if first is None or second is None:
            continue
        if copy in resized and source in resized:
            missing.add(copy)  # it ties only what is missing
        elif first.is_meta != second.is_meta and _transformers.version_is(">=5.4"):
            del model.all_tied_weights_keys[copy]  # it would compare them, and one is on disk
        elif not first.is_meta and _transformers.version_is("<5.4") and same_values(first, second):
            missing.add(copy)
            load.note_repairs(model, [retied(copy)])


def move_missing_5(wrapped: Function, model: nn.Module, args: Args, kwargs: Kwargs) -> Any:
    subject = subject_of(model)
    if subject is None or subject.has_marked_missing or _transformers.library().is_deepspeed_zero3_enabled():
        return wrapped(*args, **kwargs)
    subject.has_marked_missing = True
    missing = set() if subject.may_stay_empty else set(named(wrapped, args, kwargs)["missing_keys"])
    unloaded = [slot for slot in subject.before if slot.kind not in SAVED]
    if missing - set(getattr(model, "all_tied_weights_keys", ())):
        unloaded += [slot for slot in slots(model) if slot.name in missing]
    result = wrapped(*args, **kwargs)
    with plain_torch():
        _prefill(subject, [slot for slot in unloaded if _is_due(subject, slot)])
    return result


def _is_due(subject: Subject, slot: Slot) -> bool:
    return place_of(subject.device_map, slot.name) != "meta" and not is_intended(slot)


def _prefill(subject: Pretrained, unloaded: list[Slot]) -> None:
    """Put the constructor's values in place, so that `_init_weights` finds what it would find in an eager build.

    Random values wait behind a marker. If `_init_weights` draws them itself, the generator must not have moved.
    """
    views = {view.name for view in subject.ties.views}
    recipes: list[tuple[Slot, Ref]] = []
    devices, repairs = {}, []
    for old in unloaded:
        new = old.now()
        if old.kind == ATTRIBUTE and new is not old:
            continue  # the module's own doing: an RNN lists each weight that it is given
        fits = storage_of(new.tensor) is not None and new.tensor.shape == old.tensor.shape
        if not new.tensor.is_meta:
            devices[old.name] = new.tensor.device
        if old.kind not in SAVED and new is not old:
            for flag in _BUFFER_FLAGS - vars(new.tensor).keys():
                vars(old.tensor).pop(flag, None)
        if old.name in views or (not fits and (old.kind in SAVED or old.tensor.is_meta)):
            _mark_unfilled(old, new, None)
        elif not old.tensor.is_meta:
            if new is not old:
                moved = old.tensor.to(new.tensor.device)
                if old.kind in SAVED:
                    new.tensor.data = moved.to(new.tensor.dtype)
                    vars(new.tensor).update(vars(old.tensor))
                else:
                    old.put(moved)
                repairs.append((Finding("restored", old.name, "kept as the constructor made it"), old))
        elif old.kind not in SAVED or new is not old:
            ref = ref_of(old.tensor)
            if ref is not None and not ref.is_drawn and (ref.step is not None or old.kind not in SAVED):
                recipes.append((new if old.kind in SAVED else old, ref))
            else:
                _mark_unfilled(old, new, ref)
    if recipes:
        nearest = device_finder(slots(subject.model) if len(devices) < len(unloaded) else [])
        filled = fill(recipes, lambda slot: devices.get(slot.name) or nearest(slot))
        repairs += zip(filled, (slot for slot, _ in recipes), strict=True)
    subject.prefilled = [(repair, slot.now(), version_of(slot.now().tensor)) for repair, slot in repairs]


def _mark_unfilled(old: Slot, new: Slot, recipe: Ref | None) -> None:
    if new is not old and not canary.plant(new.tensor, recipe) and old.kind not in SAVED and new.tensor.numel():
        old.put(old.tensor)  # on meta it is still seen to have no value


def initialize_5(wrapped: Function, model: nn.Module, args: Args, kwargs: Kwargs) -> Any:
    result = wrapped(*args, **kwargs)
    if (subject := subject_of(model)) is not None:
        # What `_init_weights` wrote as well needed no repair.
        needed = [
            repair
            for repair, slot, version in subject.prefilled
            if slot.kind == ATTRIBUTE or (slot.now() is slot and version_of(slot.tensor) == version)
        ]
        load.note_repairs(model, needed)
        subject.prefilled = []
    return result
