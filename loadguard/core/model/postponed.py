"""Initialisers that a library has skipped on real memory. They run after all if no checkpoint brings the values."""

from __future__ import annotations

import copy
from typing import Any

import torch
from torch import Tensor

from loadguard.core.model import markers
from loadguard.core.model.fill import deliver
from loadguard.core.model.slots import Slot
from loadguard.core.notes import note_of
from loadguard.core.recording.recipe import Recipe, last_step, record_fill
from loadguard.core.recording.replay import replay
from loadguard.core.tensors import META, storage_of


class _Postponed(Recipe):
    __slots__ = ()


def postpone(func: Any, tensor: Tensor, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    """Note a call that overwrites `tensor`. A marker stands for a whole storage, so a part of one is filled now."""
    blank = torch.empty(tensor.shape, dtype=tensor.dtype, device=META)
    note = record_fill(blank.untyped_storage(), blank, func, args, kwargs)
    recipe = Recipe(blank, blank.nbytes, note.token or 0, last_step(note))
    if not (is_whole(tensor) and leave_to(recipe, tensor)):
        catch_up(tensor)
        _compute(recipe, tensor)


def leave_to(recipe: Recipe, tensor: Tensor) -> bool:
    """Mark `tensor` as unfilled, if it can hold a marker."""
    (postponed := copy.copy(recipe)).__class__ = _Postponed
    return markers.mark(tensor, postponed)


def is_whole(tensor: Tensor) -> bool:
    return tensor.is_contiguous() and tensor.nbytes == storage_of(tensor).nbytes()


def awaits_initialiser(tensor: Tensor) -> bool:
    return type(note_of(tensor).recipe) is _Postponed


def is_postponed(slot: Slot) -> bool:
    return awaits_initialiser(slot.tensor)


def catch_up(tensor: Tensor) -> None:
    """Initialise the storage of `tensor`, which is about to be read or partly written."""
    note = note_of(tensor)
    if awaits_initialiser(tensor) and markers.is_unfilled(tensor):
        memory = torch.empty(0, dtype=tensor.dtype, device=tensor.device).set_(storage_of(tensor))
        _compute(note.recipe, memory)


def _compute(recipe: Recipe, tensor: Tensor) -> None:
    deliver(tensor, recipe.view(replay([recipe])[0]).reshape(tensor.shape))
