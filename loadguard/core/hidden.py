"""Meta tensors that a model holds out of any slot's reach: in closures, partials or objects within objects.

They may as well be somebody else's, such as a trainer's. So they are given their value where it is certain, and never
count as a fault.
"""

from __future__ import annotations

import gc
from collections.abc import Iterator
from types import FunctionType, ModuleType
from typing import Any

import torch
from torch import Tensor, nn

from loadguard.core import guard, load
from loadguard.core.holes import find_holes, is_intended
from loadguard.core.log import ref_of
from loadguard.core.repair import fill
from loadguard.core.slots import ATTRIBUTE, SAVED, Holders, Slot, all_modules, slots
from loadguard.core.tensors import storage_of, storages_of
from loadguard.report import Finding

_MAX_DEPTH = 12
_MAX_OBJECTS = 2_000  # per attribute


class _Hidden(Slot):
    def put(self, tensor: Tensor) -> None:
        """Its holder cannot be written to, so the tensor itself turns into the real one."""
        if self.tensor.is_meta:
            torch._C._swap_tensor_impl(self.tensor, tensor)


def restore_hidden(model: nn.Module, held: list[Slot], holders: Holders, device: torch.device) -> list[Finding]:
    """Call this before the weights are replaced, while their views can still be told from other tensors."""
    found = list(_reach(holders))
    if load.current() is not None:  # elsewhere they are watched from the start
        _watch_unregistered(model, [item for _, item in found if isinstance(item, nn.Module)])
    tensors = [(name, item) for name, item in found if type(item) is Tensor and item.is_meta]
    if not tensors:
        return []
    in_slots = {id(slot.tensor) for slot in held if slot.kind == ATTRIBUTE}
    saved, unsaved = (
        {id(storage) for slot in held if (slot.kind in SAVED) == is_saved for _, storage in storages_of(slot.tensor)}
        for is_saved in (True, False)
    )

    def follows_weight(tensor: Tensor) -> bool:
        """Its log describes the initial values, not the loaded ones. An earlier call may have replaced the weight."""
        storage = id(storage_of(tensor))
        return storage in saved or (storage not in unsaved and guard.was_registered(tensor))

    hidden: list[Slot] = [
        _Hidden(f"a tensor inside {name}", tensor, ATTRIBUTE, model, name)
        for name, tensor in tensors
        if id(tensor) not in in_slots and not follows_weight(tensor)
    ]
    refs = [(slot, ref_of(slot.tensor)) for slot in hidden if not is_intended(slot)]
    recipes = [(slot, ref) for slot, ref in refs if ref is not None and ref.step is not None and not ref.is_drawn]
    return fill(recipes, lambda _: device) if recipes else []


def _watch_unregistered(model: nn.Module, reached: list[nn.Module]) -> None:
    """A module that is kept in a list is in no checkpoint. Its first forward restores it, or raises."""
    registered = set(map(id, all_modules(model))) if reached else ()
    for module in reached:
        if id(module) not in registered and not any(inner is model for inner in all_modules(module)):
            guard.watch_each(find_holes(module, slots(module)))


def _reach(holders: Holders) -> Iterator[tuple[str, Any]]:
    """(attribute, object) for the tensors and modules that the attributes lead to."""
    seen: set[int] = set()
    for name, holder in holders.values():
        level, budget = [holder], len(seen) + _MAX_OBJECTS
        for _ in range(_MAX_DEPTH):
            inner: list[Any] = []
            for item in level:
                if id(item) in seen or len(seen) > budget:
                    continue
                seen.add(id(item))
                kind = type(item)  # isinstance() would wake a lazy proxy
                if issubclass(kind, (Tensor, nn.Module)):
                    yield name, item
                elif kind is FunctionType:  # and not its globals
                    inner += (item.__closure__, item.__defaults__, item.__kwdefaults__)
                elif not issubclass(kind, (type, ModuleType)):
                    inner += gc.get_referents(item)
            if not (level := list(filter(gc.is_tracked, inner))):
                break
