"""Leave no tensor on meta, uninitialised or untied after a transformers `from_pretrained`."""

from __future__ import annotations

import copy
import inspect
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from loadguard.core import canary, load
from loadguard.core.assign import assign_one
from loadguard.core.holes import is_intended
from loadguard.core.log import Ref, ref_of, version_of
from loadguard.core.repair import device_finder, fill
from loadguard.core.shield import shielded
from loadguard.core.slots import ATTRIBUTE, SAVED, Slot, slots
from loadguard.core.subject import Subject, place_of
from loadguard.core.tensors import plain_torch, storage_of
from loadguard.patches import _transformers
from loadguard.patches._calls import Args, Function, Kwargs, named, source_of
from loadguard.report import Finding

# What nn.Buffer sets. transformers' replacement lacks them, so assigning it to a module makes a plain attribute.
_BUFFER_FLAGS = frozenset({"_is_buffer", "persistent"})


class _Model(Subject):
    def __init__(self, running: load.Load, model: nn.Module, device_map: Any) -> None:
        super().__init__(running, model)
        self.device_map = device_map
        self.takes_new_weights = True
        self.may_stay_empty = _transformers.awaits_broadcast() or _transformers.library().is_deepspeed_zero3_enabled()
        self.has_marked_missing = False
        self.prefilled: list[tuple[Finding, Slot, int]] = []  # with the write count that each had then


def from_pretrained(wrapped: Function, cls: type, args: Args, kwargs: Kwargs) -> Any:
    with load.loading(source_of(args, kwargs)):
        return wrapped(*args, **kwargs)


def _read(subject: Subject, wrapped: Function, args: Args, kwargs: Kwargs) -> Any:
    try:
        subject.load.is_reading = True
        return wrapped(*args, **kwargs)
    finally:
        subject.load.is_reading = False


def _subject_of(model: nn.Module) -> _Model | None:
    subject = _transformers.subject_of(model)
    return subject if isinstance(subject, _Model) else None


# transformers 4 initialises what the checkpoint lacks, and then reads it.


def load_4(wrapped: Function, _: type, args: Args, kwargs: Kwargs) -> Any:
    running = load.current()
    if running is None or running.subjects:
        return wrapped(*args, **kwargs)
    call = named(wrapped, args, kwargs)
    model = call["model"]
    if "loaded_keys" in call:  # before 4.50 the weights are tied only further in
        model.tie_weights()
    subject = _Model(running, model, call.get("device_map"))
    subject.build_dtype = call.get("dtype") or subject.build_dtype
    subject.build = _builder(model)
    subject.fetch = lambda names: _fetch(running, call, names)
    result = _read(subject, wrapped, args, kwargs)
    with plain_torch():
        if not subject.has_marked_missing and running.routes is not None:  # _fast_init=False initialises nothing
            loaded = set(running.routes.values())
            _mark_missing(subject, [slot for slot in subject.before if slot.name not in loaded])
        subject.retie()  # before tie_weights() copies a meta embedding over a loaded head
    if running.routes is not None and _transformers.version_is("<4.56"):
        _tie_inner_heads(subject, set(running.routes.values()))
    return result


def _tie_inner_heads(subject: _Model, loaded: set[str]) -> None:
    """Before 4.56 a load ties only the outermost model, so an inner head that was saved as a tie comes back random."""
    saved = dict(subject.saved_now())
    filled = {id(tensor) for name, tensor in saved.items() if name in loaded}
    missing = [name for name, tensor in saved.items() if id(tensor) not in filled]
    if not missing:
        return
    tables = {saved[name].shape for name in loaded & saved.keys() if isinstance(subject.names[name][0], nn.Embedding)}
    inner = tuple(prefix for prefix, _ in _transformers.submodels(subject.model) if prefix)
    heads = [name for name in missing if name.startswith(inner) and saved[name].shape in tables]
    twin = {slot.name: slot.tensor for slot in subject.twin()} if heads else {}
    sources = {id(twin[name]): name for name in loaded & twin.keys()}
    repairs = []
    for name in heads:
        if source := sources.get(id(twin.get(name))):
            module, key = subject.names[name]
            module._parameters[key] = saved[source]
            repairs.append(Finding("tied", name, "shares its data again"))
    load.note_repairs(subject.model, repairs)


def set_tensor_4(wrapped: Function, _: None, args: Args, kwargs: Kwargs) -> Any:
    """transformers makes a whole `load_state_dict` call for each tensor. Saving that pays for our checks."""
    running = load.current()
    if running is not None and running.is_reading and len(args) == 3 and args[0] is running.subjects[0].model:
        place = running.subjects[0].names.get(args[1])
        if place is not None and assign_one(*place, args[2]):
            return None
    return wrapped(*args, **kwargs)


def _builder(model: Any) -> Any:
    """Repeat the constructor call. Its arguments are only to be had from the frame that made it."""
    frame = inspect.currentframe()
    while frame is not None and not {"model_args", "model_kwargs"} <= set(frame.f_code.co_varnames):
        frame = frame.f_back
    if frame is None:
        return None
    args, kwargs = frame.f_locals["model_args"], frame.f_locals["model_kwargs"]
    return lambda: type(model)(copy.deepcopy(model.config), *args, **kwargs)


def _fetch(running: load.Load, call: Kwargs, names: Iterable[str]) -> dict[str, Tensor]:
    wanted = set(names)
    keys = {key: name for key, name in (running.routes or {}).items() if name in wanted}
    values: dict[str, Tensor] = {}
    for source in [call["state_dict"]] if call["state_dict"] is not None else _transformers.files_of(call):
        if len(values) < len(keys):
            state = source if isinstance(source, dict) else _transformers.read_file(source, call)
            values.update({name: state[key] for key, name in keys.items() if key in state and not state[key].is_meta})
    return values


def _mark_missing(subject: _Model, candidates: list[Slot]) -> None:
    """Mark the memory that transformers has given to tensors that the checkpoint lacks."""
    subject.has_marked_missing = True
    names = {slot.name for slot in candidates}
    for name, tensor in () if subject.may_stay_empty else subject.saved_now():
        if not tensor.is_meta and name in names and type(tensor) in (Tensor, nn.Parameter):
            canary.plant(tensor)


def initialize_4(wrapped: Function, model: Any, args: Args, kwargs: Kwargs) -> Any:
    running = load.current()
    if running is None or not running.is_reading:
        return wrapped(*args, **kwargs)
    subject, module = running.subjects[0], args[0]
    if isinstance(subject, _Model) and not subject.has_marked_missing:
        _mark_missing(subject, subject.before)
    if module._non_persistent_buffers_set and vars(module).get("_is_hf_initialized") and _transformers.is_custom(model):
        # The module is passed over because its weights are loaded, but an eager build also initialises its buffers.
        with torch.random.fork_rng(devices=[]), shielded([slot for slot in slots(module) if slot.kind in SAVED]):
            model._init_weights(module)
    return wrapped(*args, **kwargs)


# transformers 5 reads the checkpoint, replaces every other tensor by uninitialised memory, and then initialises.


def load_5(wrapped: Function, _: type, args: Args, kwargs: Kwargs) -> Any:
    running = load.current()
    if running is None or running.subjects:  # an adapter comes this way too
        return wrapped(*args, **kwargs)
    call = named(wrapped, args, kwargs)
    model = call["model"]
    subject = _Model(running, model, call["load_config"].device_map)
    result = _read(subject, wrapped, args, kwargs)
    missing = (result[0] if isinstance(result, tuple) else result).missing_keys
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


def move_missing_5(wrapped: Function, model: nn.Module, args: Args, kwargs: Kwargs) -> Any:
    subject = _subject_of(model)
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


def _prefill(subject: _Model, unloaded: list[Slot]) -> None:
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
    if (subject := _subject_of(model)) is not None:
        # What `_init_weights` wrote as well needed no repair.
        needed = [
            repair
            for repair, slot, version in subject.prefilled
            if slot.kind == ATTRIBUTE or (slot.now() is slot and version_of(slot.tensor) == version)
        ]
        load.note_repairs(model, needed)
        subject.prefilled = []
    return result
