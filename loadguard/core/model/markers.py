"""Telling memory that nobody has filled from memory that somebody has.

A write through `.data`, numpy or a collective leaves no trace in torch. So memory that is known to be uninitialised
gets a marker in its first, middle and last element.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor

from loadguard.core.model import shards
from loadguard.core.notes import note_of, note_on, writable_note
from loadguard.core.recording.recipe import Recipe
from loadguard.core.tensors import INTEGERS, is_addressable, is_dense, storage_of, storages_of, unobserved

# The bits of 37 * 2**-24. Casts keep it exactly, and in rows that only pad a weight it is as good as zero.
_TINY = {torch.float16: 0x25, torch.bfloat16: 0x3614, torch.float32: 0x3614 << 16, torch.float64: 0x3EC28 << 44}
# A NaN with a rare payload. It survives arithmetic, so a loader can tell what was computed from marked memory.
_NAN = {torch.float16: 0x7FFD, torch.bfloat16: 0x7FFD, torch.float32: 0x7FFD7FFD, torch.float64: 0x7FFD7FFD7FFD7FFD}
_WORD = 0x5A7E3CA5  # for other dtypes, four bytes at a time: any single byte is a valid small integer

were_placed = False


class Marker(NamedTuple):
    dtype: torch.dtype  # the memory is looked at as `count` integers of this dtype, from `start` on
    start: int
    count: int  # type: ignore[assignment]
    bits: int

    def cells(self, storage: Any) -> list[Tensor]:
        if (self.start + self.count) * self.dtype.itemsize > storage.nbytes():
            return []  # FSDP frees the storage of a parameter that it is not using
        flat = torch.empty(0, dtype=self.dtype, device=storage.device).set_(storage, self.start, (self.count,))
        return [flat[0], flat[self.count // 2], flat[-1]]

    def read(self, storage: Any) -> list[int]:
        with unobserved():
            cells = self.cells(storage)
            return torch.stack(cells).tolist() if cells else []


def _marker_for(part: Tensor, bits: dict[torch.dtype, int]) -> Marker | None:
    start, size = part.storage_offset() * part.element_size(), part.element_size() if part.dtype in bits else 4
    if not is_addressable(part.device) or part.nbytes < size or start % size or not is_dense(part):
        return None
    return Marker(INTEGERS[size], start // size, part.nbytes // size, bits.get(part.dtype, _WORD))


def mark(tensor: Tensor, recipe: Recipe | None = None, *, spreads: bool = False) -> bool:
    """Mark a real tensor as unfilled, if it can hold a marker. `recipe` is what its constructor would put there.

    A marker that `spreads` is NaN. Only a loader may use it, since that leaves none in the model that it returns.
    """
    global were_placed
    is_marked = False
    with unobserved():
        for part, storage in storages_of(tensor):
            marker = _marker_for(part, _NAN if spreads else _TINY)
            if marker and (cells := marker.cells(storage)):
                for cell in cells:
                    cell.fill_(marker.bits)
                note = writable_note(storage)
                note.marker, note.recipe = marker, recipe if part is tensor else None
                is_marked = were_placed = True
        if shards.is_shard(tensor) and not tensor.is_meta:
            shards.note_whole(tensor, recipe)
    return is_marked


def unmark(tensor: Tensor) -> None:
    """What a load wrote is filled, whatever its bytes are."""
    for _, storage in storages_of(tensor):
        if (note := note_on(storage)).marker is not None:
            note.marker = note.recipe = note.whole = None


def _left_in(storage: Any) -> int:
    """How many of the three markers are left, or 0 once the memory counts as filled."""
    note = note_on(storage)
    if note.marker is None:
        return 0
    left = note.marker.read(storage).count(note.marker.bits)
    if left >= (1 if note.marker.bits in _NAN.values() else 2):
        return left
    note.marker = note.recipe = note.whole = None  # what is still unwritten is padding
    return 0


def is_unfilled(tensor: Tensor) -> bool:
    return were_placed and any(_left_in(storage) for _, storage in storages_of(tensor))


def is_partly_written(tensor: Tensor) -> bool:
    return any(0 < _left_in(storage) < 3 for _, storage in storages_of(tensor))


def shows_in(view: Tensor) -> bool:
    """Whether a part of a larger storage was copied from unfilled memory."""
    marker = _marker_for(view, _TINY) if storage_of(view) is not None else None
    return marker is not None and marker.read(storage_of(view)) == [marker.bits] * 3


def notice_copy(tensor: Tensor | None) -> None:
    """Mark a tensor that has the marker at both ends: it was cast, copied or gathered from unfilled memory."""
    for part, storage in storages_of(tensor) if tensor is not None else ():
        marker = _marker_for(part, _TINY) if part.dtype in _TINY and note_on(storage).marker is None else None
        if marker and marker.read(storage)[::2] == [marker.bits] * 2:
            mark(part)


def notice_spread(tensor: Tensor) -> None:
    """Mark a tensor that has NaN at an end: it was computed from marked memory. Not for loaded values."""
    storage = storage_of(tensor)
    if tensor.dtype in _NAN and storage is not None and note_on(storage).marker is None:
        marker = _marker_for(tensor, _NAN)
        if marker and any(cell.view(tensor.dtype).isnan() for cell in marker.cells(storage)[::2]):
            mark(tensor, spreads=True)


def carry_over(original: Tensor, copy: Tensor) -> None:
    """Mark the cast, moved or cloned copy of a tensor that nobody has written to."""
    note = note_of(shards.local_of(original))
    if not is_unfilled(original) or is_partly_written(original):
        return
    if mark(copy, shards.recipe_for(original) if shards.is_shard(original) else note.recipe) and note.doubt:
        writable_note(storage_of(shards.local_of(copy))).doubt = note.doubt
