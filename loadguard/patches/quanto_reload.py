"""Keep buffers and ties through optimum-quanto's `requantize`."""

from __future__ import annotations

from typing import Any

from loadguard.core import guard, load
from loadguard.core.holes import find_holes
from loadguard.core.repair import blank, mend
from loadguard.core.slots import ATTRIBUTE, NON_PERSISTENT, slots
from loadguard.core.tensors import CPU, plain_torch
from loadguard.core.ties import Ties
from loadguard.patches._calls import Args, Function, Kwargs, named


def requantize(wrapped: Function, _: None, args: Args, kwargs: Kwargs) -> Any:
    """quanto would give every meta tensor uninitialised memory, and wrap each tied parameter on its own."""
    model = named(wrapped, args, kwargs)["model"]
    with plain_torch():
        held = slots(model)
        ties = Ties(held)
        repairs, holes = mend(model, held, draw=(NON_PERSISTENT, ATTRIBUTE), device_of=lambda _: CPU)
        on_meta = [slot for slot in holes if slot.tensor.is_meta and slot.kind != ATTRIBUTE]
        rooms = {id(slot.tensor): blank(slot.tensor, CPU) for slot in on_meta}
        for slot in on_meta:
            slot.put(rooms[id(slot.tensor)])
        del held, holes, on_meta, rooms
    result = wrapped(*args, **kwargs)
    with plain_torch():
        repairs += ties.retie(slots(model))
        guard.arm(model, find_holes(model, slots(model)))
    load.note_repairs(model, repairs)
    return result
