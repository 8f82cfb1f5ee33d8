"""transformers 5 reads the checkpoint, replaces every other tensor by uninitialised memory, and then initialises."""

from __future__ import annotations

from typing import Any

from torch import nn

from loadguard.catalogue.behaviours import COMPARES_TIED_WEIGHTS
from loadguard.core.loading import loader_call
from loadguard.core.model.body import is_of_saved_class, output_embeddings
from loadguard.core.model.fill import device_finder, fill, mark_successor, place_of
from loadguard.core.model.slots import ATTRIBUTE, SAVED, Slot, parameter_at
from loadguard.core.model.ties import retied
from loadguard.core.model.unfilled import is_intended, recipe_of
from loadguard.core.notes import writable_note
from loadguard.core.recording.recipe import Recipe, version_of
from loadguard.core.tensors import plain_torch, same_values, storage_of
from loadguard.gates import holds
from loadguard.patches.arguments import Args, Function, Kwargs, named
from loadguard.patches.transformers.library import is_custom
from loadguard.patches.transformers.repair import PretrainedRepair
from loadguard.report import Finding

# What nn.Buffer sets. transformers' replacement lacks them, so assigning it to a module makes a plain attribute.
_BUFFER_FLAGS = frozenset({"_is_buffer", "persistent"})


def settle_ties(repair: PretrainedRepair, outcome: Any) -> None:
    """Call this when the checkpoint is read. transformers ties only what the model declares."""
    model, missing = repair.model, outcome.missing_keys
    _settle_saved_twice(model, missing, {name for name, *_ in outcome.mismatched_keys})
    _declare_unsaved_head(repair, missing)
    declared = {*model.all_tied_weights_keys, *model.all_tied_weights_keys.values()}
    made_by_hand = [group for group in repair.ties.groups if declared.isdisjoint(group) and set(group) - missing]
    if made_by_hand:
        with plain_torch():
            names = {name for group in made_by_hand for name in group}
            loader_call.log(model, repair.ties.retie(repair.ties.members[name].now() for name in names))
        missing -= names


def _declare_unsaved_head(repair: PretrainedRepair, missing: set[str]) -> None:
    """A class of the library's may have lost the declaration of a tie that it had when it saved the checkpoint."""
    model, ties = repair.model, repair.model.all_tied_weights_keys
    if not (missing - {*ties, *ties.values()} and getattr(model.config, "tie_word_embeddings", False)):
        return
    if is_custom(model) or not is_of_saved_class(model) or (head := output_embeddings(model)) is None:
        return
    names = {id(slot.module): name for name, slot in repair.names.items() if slot.key == "weight"}
    if (copy := names.get(id(head))) in missing and copy not in {*ties, *ties.values()}:
        source = names.get(id(model.get_input_embeddings()))
        if source and source not in missing and repair.names[source].current().shape == head.weight.shape:
            ties[copy] = source
            loader_call.log(model, [retied(str(copy))])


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
        elif first.is_meta != second.is_meta and holds(COMPARES_TIED_WEIGHTS):
            del model.all_tied_weights_keys[copy]  # it would compare them, and one is on disk
        elif not first.is_meta and not holds(COMPARES_TIED_WEIGHTS) and same_values(first, second):
            missing.add(copy)
            loader_call.log(model, [retied(copy)])


def move_missing(wrapped: Function, model: nn.Module, args: Args, kwargs: Kwargs) -> Any:
    repair = loader_call.repair_of(model)
    if repair is None or repair.has_marked_missing or repair.is_partitioned:
        return wrapped(*args, **kwargs)
    repair.has_marked_missing = True
    unloaded = [slot for slot in repair.before if slot.kind not in SAVED]
    if not (repair.awaits_broadcast or repair.reads_everything):
        missing = set(named(wrapped, args, kwargs)["missing_keys"])
        if missing - set(getattr(model, "all_tied_weights_keys", ())):
            unloaded += [slot.now() for name, slot in repair.names.items() if name in missing]
    result = wrapped(*args, **kwargs)
    with plain_torch():
        _prefill(repair, [s for s in unloaded if place_of(repair.device_map, s.name) != "meta" and not is_intended(s)])
    return result


def _prefill(repair: PretrainedRepair, unloaded: list[Slot]) -> None:
    """Put the constructor's values in place, so that `_init_weights` finds what it would find in an eager build.

    Random values wait behind a marker. If `_init_weights` draws them itself, the generator must not have moved.
    """
    views = {view.name for view in repair.ties.views}
    recipes: list[tuple[Slot, Recipe]] = []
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
            _mark_unfilled(old, new)
            writable_note(storage_of(new.tensor)).recipe = None  # it is of another shape, or of the initial weights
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
            recipe = recipe_of(old)
            if recipe is not None and not recipe.is_drawn and (recipe.step is not None or old.kind not in SAVED):
                recipes.append((new if old.kind in SAVED else old, recipe))
            else:
                _mark_unfilled(old, new)
    if recipes:
        nearest = device_finder([slot.now() for slot in repair.names.values()] if len(devices) < len(unloaded) else [])
        filled = fill(recipes, lambda slot: devices.get(slot.name) or nearest(slot))
        by_name = {slot.name: slot for slot, _ in recipes}
        repairs += [(finding, by_name.pop(finding.name)) for finding in filled]
        for old in (slot for slot in unloaded if slot.name in by_name):  # its calls could not be repeated
            _mark_unfilled(old, old.now())
    repair.prefilled.extend((finding, slot.now(), version_of(slot.now().tensor)) for finding, slot in repairs)


def _mark_unfilled(old: Slot, new: Slot) -> None:
    if new is old or mark_successor(old, new.tensor, spreads=True):
        return
    if old.kind not in SAVED and new.tensor.numel():
        old.put(old.tensor)  # on meta it is still seen to have no value


def log_prefilled(repair: PretrainedRepair) -> None:
    """What `_init_weights` wrote as well needed no repair."""
    needed = [
        finding
        for finding, slot, version in repair.prefilled
        if slot.kind == ATTRIBUTE or (slot.now() is slot and version_of(slot.tensor) == version)
    ]
    loader_call.log(repair.model, needed)
    repair.prefilled.clear()
