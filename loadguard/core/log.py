"""The log of a meta storage: the calls that made and changed it.

A storage points to its last step, and a step points to the steps it read. Nothing points forward, so a log is freed
with the last tensor that depends on it.
"""

from __future__ import annotations

import itertools
from typing import Any

import torch
from torch import Tensor

from loadguard.core.calls import is_random
from loadguard.core.tensors import CPU, META, plain_torch, storage_of

new_id = itertools.count().__next__


class Ref:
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

    @property
    def is_drawn(self) -> bool:
        """Whether its value needs random numbers that the constructor did not seed."""
        return self.step is not None and self.step.is_drawn

    def view(self, storage: Any) -> Tensor:
        tensor = torch.empty(0, dtype=self.dtype, device=storage.device)
        tensor.set_(storage, self.offset, self.shape, self.stride)
        return tensor.conj() if self.conjugate else tensor


class Stream:
    """Where a seeded call takes its random numbers from: `state`, or where the step `after` left off."""

    __slots__ = ("after", "drawn_bytes", "state")

    def __init__(self, state: Tensor, after: Step | None = None) -> None:
        self.state = state
        self.after = after
        self.drawn_bytes = 0  # before this call
        if after is not None and after.stream is not None:
            size = sum(ref.nbytes for ref in (*after.writes, *after.made.values()))
            self.drawn_bytes = after.stream.drawn_bytes + max(size, state.nbytes)


class Step:
    """One call, with a Ref in place of each meta tensor."""

    __slots__ = (
        *("args", "default_dtype", "depth", "draws", "func", "is_drawn", "kwargs"),
        *("made", "order", "pinned", "reads", "stream", "writes"),
    )

    def __init__(
        self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any], reads: list[Ref], writes: list[Ref]
    ) -> None:
        self.order = new_id()
        self.func = func
        self.args = args
        self.kwargs = kwargs
        self.reads = reads
        self.writes = writes
        self.made: dict[int, Ref] = {}  # by position among the tensors that the call returns
        self.default_dtype = torch.get_default_dtype()
        self.draws = is_random(func)
        self.stream: Stream | None = None
        self.pinned: dict[int, Any] | None = None  # the storages it left, once they must not be drawn again
        self.is_drawn = self.draws
        self.depth = 1
        for ref in reads:
            if ref.step is not None:
                self.is_drawn |= ref.step.is_drawn
                self.depth = max(self.depth, ref.step.depth + 1)


def version_of(tensor: Tensor) -> int:
    return 0 if tensor.is_inference() else tensor._version


def log(storage: Any, token: int, step: Step | None, version: int = 0) -> None:
    storage._loadguard_log = (token, step, version)


def log_fill(storage: Any, tensor: Tensor, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    """Log a call that overwrites all of a storage, and so ends its history."""
    token, _, version, *_ = getattr(storage, "_loadguard_log", None) or (new_id(), None, 0)
    rest, kwargs = (args[1:], kwargs) if args else (None, {**kwargs, "tensor": None})
    storage._loadguard_log = (
        *(token, _fill_step, max(version, version_of(tensor))),
        *(new_id(), torch.get_default_dtype(), func, rest, kwargs, tensor.dtype, *tensor.shape),
    )


def _fill_step(
    token: int, order: int, default_dtype: torch.dtype, func: Any, rest: Any, kwargs: Any, dtype: Any, *shape: int
) -> Step:
    with plain_torch():
        tensor = torch.empty(shape, dtype=dtype, device=META)
        target = Ref(tensor, tensor.nbytes, token, None)
    args, kwargs = ((), {**kwargs, "tensor": target}) if rest is None else ((target, *rest), kwargs)
    step = Step(func, args, kwargs, [], [target])
    step.order, step.default_dtype = order, default_dtype
    return step


def log_known(storage: Any, data: Any, token: int, version: int = 0) -> None:
    """Note that a meta storage stands for the real storage `data`."""
    storage._loadguard_log = (token, _known_step, version, new_id(), data)


def _known_step(token: int, order: int, data: Any) -> Step:
    step = Step(None, (), {}, [], [])
    step.order, step.pinned = order, {token: data}
    return step


def forget(storage: Any) -> None:
    vars(storage).pop("_loadguard_log", None)


def entry_of(storage: Any) -> tuple[int, Step | None, int] | None:
    """(token, last step, the write count that it accounts for)

    Most entries are of weights that a checkpoint replaces. So they wait as one flat tuple until their step is needed.
    """
    entry = getattr(storage, "_loadguard_log", None)
    if entry is not None and len(entry) > 3:
        token, make_step, version, *details = entry
        entry = storage._loadguard_log = (token, make_step(token, *details), version)
    return entry


def ref_of(tensor: Tensor) -> Ref | None:
    """How to compute a meta tensor, or None if it was made or changed out of the recorder's sight."""
    storage = storage_of(tensor)
    entry = entry_of(storage)
    if entry is None or version_of(tensor) > entry[2]:
        return None
    return Ref(tensor, storage.nbytes(), entry[0], entry[1])


def accept_version(tensor: Tensor, storage: Any) -> None:
    """After `tensor.data = x` the tensor keeps its own write count, which says nothing of the new storage."""
    if entry := entry_of(storage):
        log(storage, entry[0], entry[1], max(entry[2], version_of(tensor)))


def stand_in(real: Tensor) -> Tensor:
    """A meta tensor whose logged value is `real`, which is kept and not copied if it is a whole CPU storage."""
    meta = torch.empty_like(real, device="meta")
    storage = storage_of(meta)
    if storage is not None:
        whole = real.device == CPU and real.stride() == meta.stride() and not real.is_conj()
        if not whole or real.untyped_storage().nbytes() != storage.nbytes():
            real = torch.empty_like(meta, device=CPU).copy_(real.detach())
        log_known(storage, real.untyped_storage(), new_id())
    return meta


def log_copy(original: Tensor, copy: Tensor) -> None:
    """Note that the meta tensor `copy` was just cloned from `original`."""
    if (source := ref_of(original)) is not None and storage_of(copy) is not None:
        _log_clone(source, copy)


def log_storage_copy(source: Ref) -> Any:
    """A new meta storage that is logged as a copy of all of the one behind `source`."""
    as_bytes = torch.empty(source.nbytes, dtype=torch.uint8, device="meta")
    whole = Ref(as_bytes, source.nbytes, source.token, source.step)
    _log_clone(whole, as_bytes)
    return as_bytes.untyped_storage()


def _log_clone(source: Ref, copy: Tensor) -> None:
    storage = copy.untyped_storage()
    step = Step(Tensor.clone, (source,), {}, [source], [])
    step.made[0] = Ref(copy, storage.nbytes(), new_id(), None)
    log(storage, step.made[0].token, source.step and step, version_of(copy))
