"""Make `load_state_dict` deliver into meta tensors, keep ties, and leave the rest of the model whole."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from loadguard.core import guard, load
from loadguard.core.assign import is_torchs_own, load_all
from loadguard.core.hidden import restore_hidden
from loadguard.core.holes import lacks_value, offloaded_modules
from loadguard.core.keys import saved_key
from loadguard.core.repair import blank, mend
from loadguard.core.slots import ATTRIBUTE, NON_PERSISTENT, PARAMETER, SAVED, Holders, Slot, slots
from loadguard.core.tensors import plain_torch
from loadguard.core.ties import Ties
from loadguard.patches._calls import Args, Function, Kwargs, named
from loadguard.report import Finding, LoadError


def load_state_dict(wrapped: Function, model: nn.Module, args: Args, kwargs: Kwargs) -> Any:
    running = load.current()
    call = {} if running is not None and running.is_reading else named(wrapped, args, kwargs)
    state = call.get("state_dict")
    if not isinstance(state, Mapping):
        return wrapped(*args, **kwargs)
    assign = bool(call.get("assign"))
    with plain_torch():
        holders: Holders = {}
        held = slots(model, holders=holders)
        holes = [slot for slot in held if lacks_value(slot.tensor)]
        ties = Ties(held if holes or assign else [])  # copying into tensors keeps what they share
        on_meta = [slot for slot in holes if slot.kind in SAVED and slot.tensor.is_meta]
        if on_meta:
            _refuse_offloaded(model, on_meta, state)
        device = _device_for(held, state) if any(slot.kind in SAVED for slot in holes) else None
        repairs = [] if device is None else restore_hidden(model, held, holders, device)
        if on_meta and device is not None and not assign:
            _make_room(on_meta, state, device, call.get("strict", True))
            held = [slot.now() for slot in held]
    had_holes = any(slot.kind != ATTRIBUTE for slot in holes)
    needs_care = bool(holes or ties.groups or ties.views)
    loaded = load_all(model, held, state, assign=assign) if is_torchs_own(wrapped) else None
    del held, holes, on_meta  # torch frees each tensor as it assigns the next
    result = nn.modules.module._IncompatibleKeys([], []) if loaded else wrapped(*args, **kwargs)
    if loaded and ties.groups:  # a module that is held under two names keeps what was assigned last
        loaded = [slot.now() for slot in loaded]
    if needs_care:
        _make_whole(model, loaded or slots(model), ties, had_holes, repairs)
    return result


def _make_whole(model: nn.Module, held: list[Slot], ties: Ties, had_holes: bool, repairs: list[Finding]) -> None:
    with plain_torch():
        repairs = repairs + ties.retie(held)
        mended, holes = mend(model, slots(model) if repairs else held, draw=(NON_PERSISTENT, ATTRIBUTE))
        # A model that was built eagerly may hold a meta tensor on purpose.
        guard.arm(model, holes if had_holes else [slot for slot in holes if slot.kind in SAVED])
    load.note_repairs(model, repairs + mended)


def _is_real(value: object) -> bool:
    return isinstance(value, Tensor) and not value.is_meta


def _refuse_offloaded(model: nn.Module, on_meta: list[Slot], state: Mapping[str, Any]) -> None:
    offloaded = offloaded_modules(model)
    if not offloaded:
        return
    if names := [slot.name for slot in on_meta if id(slot.module) in offloaded and _is_real(state.get(slot.name))]:
        cause = "offloaded and on the meta device, so the next forward would bring the old values back"
        remedy = "Load the weights before the model is offloaded, or remove its hooks first."
        raise LoadError(Finding("meta", name, cause, remedy, type(model).__name__) for name in names)


def _device_for(held: list[Slot], state: Mapping[str, Any]) -> torch.device | None:
    """Where the model is, or else the checkpoint. None if the checkpoint has no values."""
    source = next(filter(_is_real, state.values()), None)
    weights = (slot.tensor for slot in held if slot.kind == PARAMETER and not slot.tensor.is_meta)
    return None if source is None else next(weights, source).device


def _make_room(on_meta: list[Slot], state: Mapping[str, Any], device: torch.device, strict: bool) -> None:
    """Give memory to the meta tensors that torch is about to copy into, which would otherwise drop the values."""
    # A module may read a tensor from keys of its own, such as the `weight._data` of a quantized layer.
    parents = {key.rpartition(".")[0] for key in state if isinstance(key, str)}
    keys = [slot.name if slot.name in state else saved_key(slot.name) for slot in on_meta]
    wanted = {
        id(slot.tensor): slot.tensor
        for slot, key in zip(on_meta, keys, strict=True)
        if not nn.parameter.is_lazy(slot.tensor)
        and (_is_real(state[key]) if key in state else strict or key in parents)
    }
    rooms = {key: _with_memory(tensor, device) for key, tensor in wanted.items()}
    placed = [slot._replace(tensor=rooms[id(slot.tensor)]) for slot in on_meta if id(slot.tensor) in rooms]
    for slot in placed:
        slot.put(slot.tensor)
    guard.watch_each(placed)  # in case the load fails halfway


def _with_memory(tensor: Tensor, device: torch.device) -> Tensor:
    """The same object if torch allows, as in an ordinary load: an optimizer may hold it already."""
    room = blank(tensor, device)
    try:
        torch.utils.swap_tensors(tensor, room)
    except RuntimeError:  # a view or a weak reference holds on to it
        return room
    return tensor
