"""Where a meta tensor was registered. That outlasts a load of one such module, and tells the others of a tie."""

from __future__ import annotations

import weakref
from collections.abc import Iterator
from typing import Any

from torch import Tensor, nn

from loadguard.core.model.shards import local_of
from loadguard.core.notes import note_of, writable_note
from loadguard.core.recording import data_writes
from loadguard.core.tensors import storage_of, storages_of


class Place(weakref.ref):
    """A weak reference to the module. The storage owns it, so its hook goes with the tensor, whoever replaces that."""

    __slots__ = ("hooks", "interest", "key", "tensor_id")
    hooks: dict[int, Any]

    def __del__(self) -> None:
        self.hooks.pop(id(self), None)


def register(module: nn.Module, key: str, tensor: Tensor, hook: Any) -> None:
    storage = storage_of(tensor)
    for each in (storage,) if storage is not None else [each for _, each in storages_of(tensor)]:
        place: Any = Place(module)
        place.hooks, place.interest = module._forward_pre_hooks, data_writes.interest()
        place.key, place.tensor_id = key, id(tensor)
        if hook is not None:
            place.hooks[id(place)] = hook
        if (note := writable_note(each)).places:
            note.places[id(module) ^ hash(key)] = place
        else:
            note.places = {id(module) ^ hash(key): place}


def places_of(tensor: Tensor) -> Iterator[tuple[nn.Module, str]]:
    """Those of this very tensor, and not just of a view of its storage."""
    for place in list((note_of(local_of(tensor)).places or {}).values()):
        if place.tensor_id == id(tensor) and (module := place()) is not None:
            yield module, place.key
