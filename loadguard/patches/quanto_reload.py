"""Keep buffers and ties through optimum-quanto's `requantize`."""

from __future__ import annotations

from typing import Any

from loadguard.core.loading.repair import REQUANTIZE, Repair
from loadguard.core.model.fill import give_memory
from loadguard.core.model.slots import ATTRIBUTE
from loadguard.core.tensors import CPU
from loadguard.patches.arguments import Args, Function, Kwargs, named


def requantize(wrapped: Function, _: None, args: Args, kwargs: Kwargs) -> Any:
    """quanto would give every meta tensor uninitialised memory, and wrap each tied parameter on its own."""
    model = named(wrapped, args, kwargs)["model"]
    give_memory([slot for slot in Repair(model, REQUANTIZE, device=CPU).finish() if slot.kind != ATTRIBUTE], CPU)
    repair = Repair(model, REQUANTIZE)
    result = wrapped(*args, **kwargs)
    repair.finish(walks_again=True)
    return result
