"""Where a meta tensor was registered. That outlasts a load of one such module, and tells the others of a tie."""

from __future__ import annotations

import weakref
from collections.abc import Iterator
from typing import Any

from torch import Tensor, nn

from loadguard.core.notes import note_of, writable_note
from loadguard.core.recording import data_writes
from loadguard.core.tensors import storages_of


class Place:
    """The tensor's storage owns it, so its forward pre-hook goes with the tensor, whoever replaces that."""

    __slots__ = ("hooks", "interest", "key", "module", "tensor_id")

    def __init__(self, module: nn.Module, key: str, tensor: Tensor, hook: Any) -> None:
        self.hooks = module._forward_pre_hooks
        self.module, self.key, self.tensor_id = weakref.ref(module), key, id(tensor)
        self.interest = data_writes.interest()
        if hook is not None:
            self.hooks[id(self)] = hook

    def __del__(self) -> None:
        self.hooks.pop(id(self), None)


def register(module: nn.Module, key: str, tensor: Tensor, hook: Any) -> None:
    for _, storage in storages_of(tensor):
        note = writable_note(storage)
        if not note.places:
            note.places = {}
        note.places[id(module) ^ hash(key)] = Place(module, key, tensor, hook)


def places_of(tensor: Tensor) -> Iterator[tuple[nn.Module, str]]:
    """Those of this very tensor, and not just of a view of its storage."""
    for place in list((note_of(tensor).places or {}).values()):
        if place.tensor_id == id(tensor) and (module := place.module()) is not None:
            yield module, place.key
