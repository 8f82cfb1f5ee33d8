"""Computing logged tensors for real, on the CPU."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor

from loadguard.core.calls import map_leaves, tensors_in
from loadguard.core.log import Ref, Step
from loadguard.core.tensors import CPU, SMALL_BYTES, layout_of, names_meta, plain_torch
from loadguard.core.window import Window


def steps_for(refs: Iterable[Ref]) -> list[Step]:
    """The steps that `refs` depend on, in the order in which they were called."""
    found: dict[int, Step] = {}
    pending = [ref.step for ref in refs]
    while pending:
        step = pending.pop()
        if step is None or step.order in found:
            continue
        found[step.order] = step
        if step.pinned is None:
            pending += [ref.step for ref in step.reads]
            pending.append(step.stream.after if step.stream else None)
    return [found[order] for order in sorted(found)]


def draws_much(refs: Iterable[Ref]) -> bool:
    """Whether computing `refs` would draw a large random tensor, which is in all likelihood a weight."""
    drawing = [step for step in steps_for(refs) if step.draws and step.pinned is None]
    return any(ref.nbytes > SMALL_BYTES for step in drawing for ref in (*step.writes, *step.made.values()))


def replay(refs: list[Ref]) -> list[Any]:
    """The CPU storage behind each ref. Refs to one meta storage get one real storage."""
    steps = steps_for(refs)
    last_use = {ref.token: step for step in steps for ref in (*step.reads, *step.writes, *step.made.values())}
    for ref in refs:
        last_use.pop(ref.token, None)
    run = _Run()
    with Window(), plain_torch():
        for step in steps:
            run.step(step)
            for ref in (*step.reads, *step.writes, *step.made.values()):
                if last_use.get(ref.token) is step:
                    run.storages.pop(ref.token, None)
        return [run.storage(ref) for ref in refs]


class _Run:
    def __init__(self) -> None:
        self.storages: dict[int, Any] = {}
        self.stream_states: dict[int, Tensor] = {}

    def storage(self, ref: Ref) -> Any:
        if ref.token not in self.storages:
            self.storages[ref.token] = torch.UntypedStorage(ref.nbytes)
        return self.storages[ref.token]

    def step(self, step: Step) -> None:
        if step.pinned is not None:
            self.storages.update({token: storage.clone() for token, storage in step.pinned.items()})
            return
        args, kwargs = map_leaves(self._real, (step.args, step.kwargs))
        if torch.get_default_dtype() != step.default_dtype:
            torch.set_default_dtype(step.default_dtype)
        with self._stream(step):
            results = tensors_in(step.func(*args, **kwargs))
        given = {id(tensor.untyped_storage()) for tensor in tensors_in((args, kwargs))}
        for position, ref in step.made.items():
            self._keep(ref, results[position], given)
        left = (*step.writes, *step.made.values())
        if step.draws and step.stream is None and all(ref.nbytes <= SMALL_BYTES for ref in left):
            # Whatever is computed from this draw later must see the same numbers.
            step.pinned = {ref.token: self.storages[ref.token].clone() for ref in left}

    def _real(self, leaf: Any) -> Any:
        if isinstance(leaf, Ref):
            return leaf.view(self.storage(leaf))
        if names_meta(leaf):
            return CPU
        # torch.as_tensor would share a numpy array's memory with the log.
        return leaf.copy() if hasattr(leaf, "__array_interface__") else leaf

    def _keep(self, ref: Ref, result: Tensor, given: set[int]) -> None:
        storage = result.untyped_storage()
        fits = layout_of(result) == (ref.dtype, ref.offset, ref.shape, ref.stride) and storage.nbytes() >= ref.nbytes
        if fits and id(storage) not in given and storage.resizable() and result.is_conj() == ref.conjugate:
            self.storages[ref.token] = storage
        else:  # the CPU kernel chose other strides than the meta kernel, or returned its input
            ref.view(self.storage(ref)).copy_(result)

    @contextlib.contextmanager
    def _stream(self, step: Step) -> Iterator[None]:
        if step.stream is None:
            yield
            return
        after = step.stream.after
        with torch.random.fork_rng(devices=[]):
            torch.set_rng_state(step.stream.state if after is None else self.stream_states[after.order])
            yield
            self.stream_states[step.order] = torch.get_rng_state()
