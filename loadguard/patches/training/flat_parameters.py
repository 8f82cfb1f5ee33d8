"""Refuse a read of weights that were unfilled when `FullyShardedDataParallel` joined them into a flat parameter.

Their markers move with the data. So they show in the gathered weights of a forward pass, to all ranks at once.
"""

from __future__ import annotations

import sys
from typing import Any

import torch
from torch import Tensor, nn

from loadguard import gates
from loadguard.core.loading.allowances import refuse_unfilled
from loadguard.core.loading.first_use import Uses
from loadguard.core.model import markers
from loadguard.core.model.slots import PARAMETER, Slot, slots
from loadguard.core.tensors import CPU, plain_torch, runs_eagerly
from loadguard.patches.arguments import Args, Function, Kwargs, named


def flatten(wrapped: Function, handle: Any, args: Args, kwargs: Kwargs) -> Any:
    if markers.were_placed:
        call = named(wrapped, args, kwargs)
        module, joined = call["fully_sharded_module"], set(map(id, call["params"]))
        with plain_torch():
            weights = [s for s in slots(module, attributes=False) if s.kind == PARAMETER and id(s.tensor) in joined]
            if unfilled := [slot.holding(None) for slot in weights if markers.is_unfilled(slot.tensor)]:
                _Check(module, unfilled)
    return wrapped(*args, **kwargs)


class _Check:
    """Looks at all the weights in the first pass, and later at those of each layer that runs while it has none."""

    def __init__(self, module: nn.Module, unfilled: list[Slot]) -> None:
        self.unfilled, self.where = unfilled, type(module).__name__
        self.uses: list[Uses] = []
        self.handles: dict[int, list[Any]] = {}
        self._hook(module)

    def _hook(self, module: nn.Module) -> None:
        if id(module) not in self.handles:
            before, after = module.register_forward_pre_hook, module.register_forward_hook
            self.handles[id(module)] = [before(self.before), after(self.after, always_call=True)]

    @runs_eagerly
    def before(self, module: nn.Module, args: Any) -> None:
        if torch.compiler.is_compiling() or self.uses:
            return
        with plain_torch():
            views = [(slot, getattr(slot.module, slot.key, None)) for slot in self.unfilled]
            views = [(slot, view) for slot, view in views if _is_marked(view) and gates.is_on("flat-parameters")]
            self.unfilled = [slot for slot, _ in views]
            markers.mark(origin := torch.empty(1, device=CPU))  # a marker belongs to a whole storage, as no view does

        def refuse(error: Exception | None) -> None:
            refuse_unfilled((slot.holding(origin) for slot in self.unfilled), self.where)

        self.running, self.uses = module, [Uses((), refuse)]
        for _, view in views:
            self.uses[0].follow(view, origin)

    @runs_eagerly
    def after(self, module: nn.Module, args: Any, result: Any) -> None:
        if torch.compiler.is_compiling() or not self.uses or module is not self.running:
            return
        self.uses.pop().close()
        if sys.exc_info()[0] is not None:
            return
        holders = {id(slot.module): slot.module for slot in self.unfilled}
        for key in self.handles.keys() - holders.keys():
            for handle in self.handles.pop(key):
                handle.remove()
        for holder in holders.values():
            self._hook(holder)


def _is_marked(view: Any) -> bool:
    return isinstance(view, Tensor) and markers.shows_in(view)
