"""Make `load_state_dict` deliver into meta tensors, keep ties, and leave the rest of the model whole."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Mapping
from itertools import repeat
from typing import Any

import torch
from torch import Tensor, nn

from loadguard.core.keys import saved_key
from loadguard.core.loading import forward_check, loader_call
from loadguard.core.loading.repair import LOAD_STATE_DICT, Repair
from loadguard.core.model import markers, untie
from loadguard.core.model.fill import blank
from loadguard.core.model.hand_over import swapped
from loadguard.core.model.postponed import is_postponed
from loadguard.core.model.slots import PARAMETER, SAVED, Slot, all_modules, slots
from loadguard.core.model.ties import Ties
from loadguard.core.model.unfilled import offloaded_modules
from loadguard.core.notes import note_of
from loadguard.core.tensors import is_on_meta, like, plain_torch, storage_of, unobserved
from loadguard.patches.arguments import Function
from loadguard.patches.shortcuts import torch_load
from loadguard.refusal import refuse
from loadguard.report import Finding


def load(wrapped: Function, model: nn.Module, state: Mapping[str, Any], /, *args: Any, **kwargs: Any) -> Any:
    options = {"strict": True, "assign": False, **dict(zip(("strict", "assign"), args, strict=False)), **kwargs}
    if len(options) > 2 or len(args) > 2:
        return wrapped(state, *args, **kwargs)
    strict, assign = options.values()
    modules = all_modules(model)
    if not (_has_meta(modules) or forward_check.may_be_unfilled(model, modules) or untie.is_remembered(modules)):
        # Copying into tensors keeps what they share.
        ties = Ties(slots(model, attributes=False)) if assign and _has_ties(modules) else None
        result = wrapped(state, *args, **kwargs)
        if ties is not None:
            with plain_torch():
                loader_call.log(model, ties.retie())
        return result
    if type(state) not in (dict, OrderedDict):
        state = _copy_of(state)  # it may read from a file, and torch asks for each value once
    repair = Repair(model, LOAD_STATE_DICT, modules=modules)
    with plain_torch():
        state, parted, marked = _prepare(repair, modules, state, strict, assign)
    try:
        if torch_load.load_all(wrapped, modules, repair.before, state, assign=assign):
            result = nn.modules.module._IncompatibleKeys([], [])
        else:
            result = wrapped(state, *args, **kwargs)
    except RuntimeError:
        repair.finish(done=parted, walks_again=True)  # torch has loaded what it could, and the caller may go on
        raise
    with plain_torch():
        for slot in marked:
            if (tensor := slot.current()) is not None and slot.name not in result.missing_keys:
                markers.unmark(tensor)
        if markers.were_placed and result.missing_keys and _lacks_only_new_layers(repair):
            repair.policy = repair.policy._replace(initialises=is_postponed)
    repair.finish(done=parted, loaded=state.keys())
    return result


def _lacks_only_new_layers(repair: Repair) -> bool:
    """Whether most weights are there. Before that, more shards will come, and initialising would only cost time."""
    weights = [slot.now() for slot in repair.before if slot.kind == PARAMETER and slot.current() is not None]
    waiting = sum(slot.tensor.numel() for slot in weights if is_postponed(slot))
    return waiting > 0 and 2 * waiting <= sum(
        slot.tensor.numel() for slot in weights if storage_of(slot.tensor) is not None
    )


def _has_meta(modules: list[nn.Module]) -> bool:
    """Every load of every program comes by here."""
    tensors: list[Any] = []
    for module in modules:
        if parameters := module._parameters:
            tensors += parameters.values()
        if buffers := module._buffers:
            tensors += buffers.values()
    with unobserved():
        return any(map(getattr, tensors, repeat("is_meta"), repeat(False)))


def _copy_of(state: Mapping[str, Any]) -> OrderedDict[str, Any]:
    duplicate: Any = OrderedDict(state)
    if (versions := getattr(state, "_metadata", None)) is not None:
        duplicate._metadata = versions
    return duplicate


def _has_ties(modules: list[nn.Module]) -> bool:
    ids = [id(tensor) for module in modules for tensor in module._parameters.values() if tensor is not None]
    return len(set(ids)) < len(ids)


def _is_real(value: object) -> bool:
    return isinstance(value, Tensor) and not is_on_meta(value)


def _prepare(
    repair: Repair, modules: list[nn.Module], state: Mapping[str, Any], strict: bool, assign: bool
) -> tuple[Mapping[str, Any], list[Finding], list[Slot]]:
    """The state dict to load, the ties that were parted for it, and the marked slots that it will fill."""
    model, ties = repair.model, repair.ties
    saved = [slot for slot in repair.before if slot.kind in SAVED]
    on_meta = [slot for slot in saved if slot.tensor is not None]
    if on_meta and any("_hf_hook" in module.__dict__ for module in modules):
        _refuse_offloaded(model, on_meta, state)
    untie.remember(slot for slot in ties.members.values() if slot.kind in SAVED)
    if not assign:
        untie.remember(slot for slot in on_meta if len(note_of(slot.tensor).places) > 1)
    parted = []
    if untie.is_remembered(modules):
        incoming = [(slot.now(), state[slot.name]) for slot in saved if _is_real(state.get(slot.name))]
        parted = untie.part_differing(incoming, model)
        ties.release({finding.name for finding in parted})
    if strict and (lacking := ties.with_every_name(state)):  # `save_pretrained` writes a tied weight once
        state = _copy_of(state)
        state.update(lacking)
    if on_meta and not assign:
        _make_room(repair, [slot.now() for slot in on_meta if is_on_meta(slot.now().tensor)], state, strict)
    # A state dict may hold the model's own tensors, which a distributed checkpoint has filled only in part.
    copied = [] if assign else [slot for slot in saved if _is_real(state.get(slot.name))]
    return state, parted, [slot for slot in copied if not markers.is_unfilled(state[slot.name])]


def _refuse_offloaded(model: nn.Module, on_meta: list[Slot], state: Mapping[str, Any]) -> None:
    offloaded = offloaded_modules(model)
    if names := [slot.name for slot in on_meta if id(slot.module) in offloaded and _is_real(state.get(slot.name))]:
        cause = "offloaded and on the meta device, so the next forward would bring the old values back"
        remedy = "Load the weights before the model is offloaded, or remove its hooks first."
        refuse(Finding("meta", name, cause, remedy, type(model).__name__) for name in names)


def _make_room(repair: Repair, on_meta: list[Slot], state: Mapping[str, Any], strict: bool) -> None:
    """Give memory to the meta tensors that torch is about to copy into, which would otherwise drop the values."""
    source = next(filter(_is_real, state.values()), None)
    if source is None:
        return
    weights = (slot.current() for slot in repair.before if slot.kind == PARAMETER and slot.tensor is None)
    device = next(weights, source).device
    # A module may read a tensor from keys of its own, such as the `weight._data` of a quantized layer.
    parents = {key.rpartition(".")[0] for key in state if isinstance(key, str)}
    rooms: dict[int, Tensor] = {}
    for slot in on_meta:
        key = slot.name if slot.name in state else saved_key(slot.name)
        is_wanted = _is_real(state[key]) if key in state else strict or key in parents
        if is_wanted and id(slot.tensor) not in rooms and not nn.parameter.is_lazy(slot.tensor):
            rooms[id(slot.tensor)] = _with_memory(slot, device, state.get(key), repair.where)
    for slot in on_meta:
        slot.put(rooms.get(id(slot.tensor), slot.tensor))


def _with_memory(slot: Slot, device: torch.device, value: Any, where: str) -> Tensor:
    """The same object if torch allows, as in an ordinary load: an optimizer may hold it already."""
    try:
        room = blank(slot, device)
    except NotImplementedError:  # a quantized weight knows few operators
        if storage_of(slot.tensor) is not None or type(value) is not type(slot.tensor):
            cause = f"on the meta device, and a {type(slot.tensor).__name__} cannot be given memory"
            refuse([Finding("meta", slot.name, cause, "Pass assign=True.", where)])
            return slot.tensor
        room = like(slot.tensor, value.detach().clone())
    return swapped(slot.tensor, room)
