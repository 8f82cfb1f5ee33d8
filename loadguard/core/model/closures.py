"""Meta tensors that a model holds out of any slot's reach: in closures, partials, hooks, nested objects or globals.

They may as well be somebody else's, such as a trainer's. So they are given their value where it is certain, and are a
fault only once a forward pass reads them.
"""

from __future__ import annotations

import functools
import gc
from collections.abc import Iterator
from types import FunctionType, ModuleType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from loadguard.core.model.slots import ATTRIBUTE, SAVED, Holders, Slot, all_modules
from loadguard.core.notes import note_of
from loadguard.core.tensors import storage_of, storages_of

_MAX_DEPTH = 12
_MAX_OBJECTS = 2_000  # per attribute
_LIBRARIES = ("torch.", "transformers.", "diffusers.")
_CACHES = (Tensor, dict, list, tuple, type(functools.cache(id)))


class ClosureSlot(Slot):
    """Its holder cannot be written to, so the tensor itself turns into the real one."""

    def current(self) -> Tensor:
        return self.tensor

    def put(self, tensor: Tensor) -> None:
        if self.tensor.is_meta:
            torch._C._swap_tensor_impl(self.tensor, tensor)


class Found(NamedTuple):
    tensors: list[Slot]
    # A view of a weight has a recipe for the initial values, not the loaded ones. A global may serve other models.
    unfillable: list[Slot]
    modules: list[nn.Module]  # that are not registered, such as one in a plain list


def search(model: nn.Module, held: list[Slot], holders: Holders, classes: set[type]) -> Found:
    """Call this before the weights are replaced, while their views can still be told from other tensors."""
    reached, found = list(reach(holders)), Found([], [], [])
    if others := [item for _, item in reached if isinstance(item, nn.Module)]:
        registered = set(map(id, all_modules(model)))
        found.modules.extend(m for m in others if id(m) not in registered and id(model) not in map(id, all_modules(m)))
    shared = {id(item): (name, item) for name, item in reach(_shared_holders(classes))}
    shared = {key: shared[key] for key in shared.keys() - {id(item) for _, item in reached}}
    tensors = [(name, item) for name, item in (*reached, *shared.values()) if type(item) is Tensor and item.is_meta]
    if not tensors:
        return found
    in_slots = {id(slot.tensor) for slot in held}
    saved, unsaved = (
        {id(storage) for slot in held if (slot.kind in SAVED) == is_saved for _, storage in storages_of(slot.tensor)}
        for is_saved in (True, False)
    )
    for name, tensor in tensors:
        if id(tensor) not in in_slots and not note_of(tensor).is_intended:
            storage = id(storage_of(tensor))
            # An earlier call may have replaced the weight.
            is_view = storage in saved or (storage not in unsaved and note_of(tensor).places)
            slot = ClosureSlot(f"a tensor inside {name}", tensor, ATTRIBUTE, model, name)
            (found.unfillable if is_view or id(tensor) in shared else found.tensors).append(slot)
    return found


def _shared_holders(classes: set[type]) -> Holders:
    """The class attributes and globals that the methods of these classes name, if they are tensors or caches."""
    found: Holders = {}
    bases = {base for cls in classes for base in cls.__mro__[:-2]}
    for cls in [base for base in bases if not str(base.__module__).startswith(_LIBRARIES)]:
        for method in [member for member in vars(cls).values() if type(member) is FunctionType]:
            for name in method.__code__.co_names:
                value = vars(cls).get(name, method.__globals__.get(name))
                if type(value) in _CACHES and name != "__dict__":
                    found[id(value)] = name, value
    return found


def reach(holders: Holders) -> Iterator[tuple[str, Any]]:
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
