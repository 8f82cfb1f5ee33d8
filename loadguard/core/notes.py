"""What loadguard knows of a tensor. It sits on the storage: views share it, it dies with the data, no pickle has it."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from loadguard.core.tensors import storage_of


class Note:
    # Of a meta storage. See recording/recipe.py.
    token: int | None = None  # names the storage in recipes, and is None unless its value is recorded
    step: Any = None  # the last call that wrote to it
    version = 0  # the count of writes that `step` accounts for
    data_writes: Tensor | None = None  # counts those through `.data`, which torch does not
    shared: Any = None  # the real storage that `.numpy()` or `.cpu()` has handed out in its place
    is_intended = False  # the constructor itself names the meta device, so an eager build has it there too
    places: Any = ()  # where it was registered as a parameter or buffer
    was_emptied = False  # `to_empty` has given one of those places memory

    # Of a real storage. See model/markers.py.
    marker: Any = None
    name = ""  # in its model, for an error from a layer that the compiler traces alone
    recipe: Any = None  # what the constructor would have put there

    whole: Any = None  # of the storage of a shard, meta or real. See model/shards.py.
    doubt = ""  # why an eager build may have another value than the recipe gives


_NOTHING = Note()


def note_on(storage: Any) -> Note:
    """For reading: every storage that has none, and None, get the same blank note."""
    return getattr(storage, "_loadguard", _NOTHING)


def note_of(tensor: Tensor) -> Note:
    return getattr(storage_of(tensor), "_loadguard", _NOTHING)


def writable_note(storage: Any) -> Note:
    note = getattr(storage, "_loadguard", None)
    if note is None:
        note = Note()
        if storage is not None:
            storage._loadguard = note
    return note
