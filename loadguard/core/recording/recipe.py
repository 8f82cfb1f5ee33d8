"""The recipe of a meta tensor: the calls that made and changed it.

A storage's note points to its last step, and a step points to the steps it read. Nothing points forward, so a step is
freed with the last tensor that depends on it.
"""

from __future__ import annotations

import itertools
from typing import Any

import torch
from torch import Tensor

from loadguard.core.notes import Note, note_on, writable_note
from loadguard.core.recording.torch_calls import is_random
from loadguard.core.tensors import CPU, storage_of

new_id = itertools.count().__next__


class Recipe:
    """A tensor as it was at one moment: a view of storage `token` after `step`. With no step it is uninitialised."""

    __slots__ = ("conjugate", "dtype", "nbytes", "offset", "shape", "step", "stride", "token")

    def __init__(self, tensor: Tensor, nbytes: int, token: int, step: Step | None) -> None:
        self.token = token
        self.step = step
        self.nbytes = nbytes
        self.dtype = tensor.dtype
        self.shape = tensor.shape
        self.stride = tensor.stride()
        self.offset = tensor.storage_offset()
        self.conjugate = tensor.is_conj()

    @classmethod
    def blank(cls, shape: torch.Size, dtype: torch.dtype, token: int) -> Recipe:
        """Of a contiguous tensor that is all of its storage."""
        recipe = cls.__new__(cls)
        recipe.token, recipe.step, recipe.nbytes = token, None, shape.numel() * dtype.itemsize
        recipe.dtype, recipe.shape, recipe.offset, recipe.conjugate = dtype, shape, 0, False
        recipe.stride = tuple(shape[dim + 1 :].numel() for dim in range(len(shape)))
        return recipe

    @property
    def is_drawn(self) -> bool:
        """Whether its value needs random numbers that the constructor did not seed."""
        return self.step is not None and self.step.is_drawn

    def view(self, storage: Any) -> Tensor:
        tensor = torch.empty(0, dtype=self.dtype, device=storage.device)
        tensor.set_(storage, self.offset, self.shape, self.stride)
        return tensor.conj() if self.conjugate else tensor


class Step:
    """One call, with a Recipe in place of each meta tensor."""

    __slots__ = (
        *("after", "args", "array", "autocast", "default_dtype", "depth", "draws", "func", "is_drawn", "kwargs"),
        *("end_state", "made", "order", "own_seed", "pinned", "reads", "seed", "writes"),
    )

    def __init__(
        self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any], reads: list[Recipe], writes: list[Recipe]
    ) -> None:
        self.order = new_id()
        self.func = func
        self.args = args
        self.kwargs = kwargs
        self.reads = reads
        self.writes = writes
        self.made: dict[int, Recipe] = {}  # by position among the tensors that the call returns
        self.default_dtype = torch.get_default_dtype()
        self.autocast: torch.dtype | None = None
        self.array: Any = None  # the array whose memory an eager build would share with the result
        self.draws = is_random(func)
        # A seeded draw starts where the draw `after` left off, or else from the generator state `seed`.
        self.seed: Tensor | None = None
        self.after: Step | None = None
        self.end_state: Tensor | None = None  # where this one leaves off, once it has been replayed
        self.own_seed: int | None = None  # what `materialize` has given a draw that the constructor did not seed
        self.pinned: dict[int, Any] | None = None  # the storages it left, once they must not be drawn again
        self.is_drawn = self.draws
        self.depth = 1
        for recipe in reads:
            if recipe.step is not None:
                self.is_drawn |= recipe.step.is_drawn
                self.depth = max(self.depth, recipe.step.depth + 1)

    @property
    def results(self) -> tuple[Recipe, ...]:
        return *self.writes, *self.made.values()


def version_of(tensor: Tensor) -> int:
    return 0 if tensor.is_inference() else tensor._version


def record(storage: Any, token: int, step: Step | tuple[Any, ...] | None, version: int = 0) -> None:
    note = writable_note(storage)
    note.token, note.step, note.version, note.doubt = token, step, version, ""


def record_fill(storage: Any, tensor: Tensor, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Note:
    """Record a call that overwrites all of a storage, and so ends its history.

    Most fills are of weights that a checkpoint replaces. So they wait as one flat tuple until their step is needed.
    """
    note = writable_note(storage)
    if note.token is None:
        note.token = new_id()
    rest, kwargs = (args[1:], kwargs) if args else (None, {**kwargs, "tensor": None})
    note.step = (new_id(), torch.get_default_dtype(), func, rest, kwargs, tensor.dtype, tensor.shape)
    if (version := version_of(tensor)) > note.version:
        note.version = version
    note.doubt = ""
    return note


def record_value(storage: Any, data: Any, token: int, version: int = 0) -> None:
    """Note that a meta storage stands for the real storage `data`."""
    record(storage, token, (new_id(), data), version)


def last_step(note: Note) -> Step | None:
    if type(note.step) is tuple:
        order, *details = note.step
        note.step = (_value_step if len(details) == 1 else _fill_step)(note.token, *details)
        note.step.order = order
    return note.step


def _fill_step(token: Any, default_dtype: Any, func: Any, rest: Any, kwargs: Any, dtype: Any, shape: Any) -> Step:
    target = Recipe.blank(shape, dtype, token)
    args, kwargs = ((), {**kwargs, "tensor": target}) if rest is None else ((target, *rest), kwargs)
    step = Step(func, args, kwargs, [], [target])
    step.default_dtype = default_dtype
    return step


def _value_step(token: Any, data: Any) -> Step:
    step = Step(None, (), {}, [], [])
    step.pinned = {token: data}
    return step


def forget(storage: Any) -> None:
    note = writable_note(storage)
    note.token = note.step = None


def recorded(tensor: Tensor) -> Recipe | None:
    """How to compute a meta tensor, or None if it was made or changed out of the recorder's sight."""
    storage = storage_of(tensor)
    note = note_on(storage)
    if note.token is None or was_written_unseen(tensor, note):
        return None
    return Recipe(tensor, storage.nbytes(), note.token, last_step(note))


def was_written_unseen(tensor: Tensor, note: Note) -> bool:
    return version_of(tensor) > note.version or (note.data_writes is not None and note.data_writes._version > 0)


def stand_in(real: Tensor) -> Tensor:
    """A meta tensor whose recorded value is `real`, which is kept and not copied if it is a whole CPU storage."""
    meta = torch.empty_like(real, device="meta")
    storage = storage_of(meta)
    if storage is not None:
        whole = real.device == CPU and real.stride() == meta.stride() and not real.is_conj()
        if not whole or real.untyped_storage().nbytes() != storage.nbytes():
            real = torch.empty_like(meta, device=CPU).copy_(real.detach())
        record_value(storage, real.untyped_storage(), new_id())
    return meta


def record_copy(source: Recipe, copy: Tensor) -> None:
    """Note that the meta tensor `copy` has the values of `source`, in its own dtype and strides."""
    storage = copy.untyped_storage()
    recipe = copy_of(source, copy, storage.nbytes())
    record(storage, recipe.token, recipe.step, version_of(copy))


def copy_of(source: Recipe, copy: Tensor, nbytes: int) -> Recipe:
    step = Step(Tensor.to, (source, copy.dtype), {"copy": True}, [source], [])
    step.made[0] = Recipe(copy, nbytes, new_id(), None)
    return Recipe(copy, nbytes, step.made[0].token, source.step and step)


def storage_copy(source: Recipe) -> Any:
    """A new meta storage that is recorded as a copy of all of the one behind `source`."""
    as_bytes = torch.empty(source.nbytes, dtype=torch.uint8, device="meta")
    record_copy(Recipe(as_bytes, source.nbytes, source.token, source.step), as_bytes)
    return as_bytes.untyped_storage()
