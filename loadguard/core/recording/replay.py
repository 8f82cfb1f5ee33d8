"""Computing recorded tensors for real, on the CPU. It changes neither the default dtype nor the global generator."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor

from loadguard.core.recording.generators import DrawFrom, own_generator
from loadguard.core.recording.recipe import Recipe, Step
from loadguard.core.recording.torch_calls import map_leaves, name_of, tensors_in
from loadguard.core.tensors import CPU, SMALL_BYTES, layout_of, names_meta, plain_torch

REPLAY_ERRORS = (RuntimeError, IndexError, ValueError, TypeError)  # a meta kernel checks less than a real one


def steps_for(last_steps: Iterable[Step | None]) -> list[Step]:
    """These steps and those that they depend on, in the order in which they were called."""
    found: dict[int, Step] = {}
    pending = list(last_steps)
    while pending:
        step = pending.pop()
        if step is None or step.order in found:
            continue
        found[step.order] = step
        if step.pinned is None:
            pending += [recipe.step for recipe in step.reads]
            if step.after is not None and step.after.end_state is None:
                pending.append(step.after)
    return [found[order] for order in sorted(found)]


def replay(recipes: list[Recipe]) -> list[Any]:
    """The CPU storage behind each recipe. Recipes of one meta storage get one real storage."""
    with plain_torch():
        run = _Run(steps_for(recipe.step for recipe in recipes), {recipe.token for recipe in recipes})
        return [run.storage(recipe) for recipe in recipes]


def state_after(draw: Step) -> Tensor:
    """The state that a seeded draw leaves its generator in."""
    if draw.end_state is None:
        with plain_torch():
            _Run(steps_for([draw]), set())
    return draw.end_state


class _Run:
    def __init__(self, steps: list[Step], kept: set[int]) -> None:
        self.storages: dict[int, Any] = {}
        last_use = {recipe.token: step for step in steps for recipe in (*step.reads, *step.results)}
        for step in steps:
            self._run(step)
            for recipe in (*step.reads, *step.results):
                if last_use[recipe.token] is step and recipe.token not in kept:
                    self.storages.pop(recipe.token, None)

    def storage(self, recipe: Recipe) -> Any:
        if recipe.token not in self.storages:
            self.storages[recipe.token] = torch.UntypedStorage(recipe.nbytes)
        return self.storages[recipe.token]

    def _run(self, step: Step) -> None:
        if step.pinned is not None:
            self.storages.update({token: storage.clone() for token, storage in step.pinned.items()})
            return
        if step.array is not None and step.array.tobytes() != step.args[0].tobytes():
            raise ValueError("an array was changed after a tensor had been made to share its memory")
        args, kwargs = map_leaves(self._real, (step.args, step.kwargs))
        results = self._call_as_recorded(step, args, kwargs)
        given = {id(tensor.untyped_storage()) for tensor in tensors_in((args, kwargs))}
        for position, recipe in step.made.items():
            self._keep(recipe, results[position], given)
        is_repeatable = not step.draws or step.seed is not None or step.own_seed is not None
        if not is_repeatable and all(recipe.nbytes <= SMALL_BYTES for recipe in step.results):
            # Whatever is computed from this draw later must see the same numbers.
            step.pinned = {recipe.token: self.storages[recipe.token].clone() for recipe in step.results}

    def _call_as_recorded(self, step: Step, args: Any, kwargs: Any) -> list[Tensor]:
        dtypes = {position: recipe.dtype for position, recipe in step.made.items()}
        if _compares_in_default_dtype(step, args):
            args = map_leaves(_integers_as(step.default_dtype), args)
        results = self._call(step, args, kwargs)
        retries = _with_explicit_dtype(step, args, kwargs)
        while any(results[position].dtype != dtype for position, dtype in dtypes.items()):
            if step.autocast is not None:
                raise ValueError("it ran under autocast, which casts on the CPU and not on the meta device")
            if (retry := next(retries, None)) is None:
                raise ValueError(f"{name_of(step.func)}() gives another dtype than it gave on the meta device")
            with contextlib.suppress(*REPLAY_ERRORS):
                results = self._call(step, *retry)
        return results

    def _call(self, step: Step, args: Any, kwargs: Any) -> list[Tensor]:
        generator = _generator_for(step)
        with contextlib.ExitStack() as contexts:
            if step.autocast is not None:
                contexts.enter_context(torch._C._SetExcludeDispatchKeyGuard(torch._C.DispatchKey.AutocastCPU, False))
                contexts.enter_context(torch.autocast("cpu", step.autocast, cache_enabled=False))
            if generator is not None and _takes_generator(step):
                kwargs = {**kwargs, "generator": generator}
            elif generator is not None:
                contexts.enter_context(DrawFrom(generator))
            results = tensors_in(step.func(*args, **kwargs))
        if step.seed is not None:
            step.end_state = generator.get_state()
        return results

    def _real(self, leaf: Any) -> Any:
        if isinstance(leaf, Recipe):
            return leaf.view(self.storage(leaf))
        if names_meta(leaf):
            return CPU
        # torch.as_tensor would share a numpy array's memory with the step.
        return leaf.copy() if hasattr(leaf, "__array_interface__") else leaf

    def _keep(self, recipe: Recipe, result: Tensor, given: set[int]) -> None:
        storage = result.untyped_storage()
        layout = recipe.dtype, recipe.offset, recipe.shape, recipe.stride
        fits = layout_of(result) == layout and storage.nbytes() >= recipe.nbytes
        if fits and id(storage) not in given and storage.resizable() and result.is_conj() == recipe.conjugate:
            self.storages[recipe.token] = storage
        else:  # the CPU kernel chose other strides than the meta kernel, or returned its input
            recipe.view(self.storage(recipe)).copy_(result)


def _generator_for(step: Step) -> Any:
    if step.seed is not None:
        return torch.Generator().set_state(step.after.end_state if step.after else step.seed)
    if step.own_seed is not None:
        return torch.Generator().manual_seed(step.own_seed)
    return own_generator() if step.draws else None


def _takes_generator(step: Step) -> bool:
    """The usual initialisers do, which spares them a dispatch mode."""
    is_initialiser = "generator" in step.kwargs and getattr(step.func, "__module__", None) == "torch.nn.init"
    return (is_initialiser or step.func in (Tensor.normal_, Tensor.uniform_)) and step.kwargs.get("generator") is None


def _with_explicit_dtype(step: Step, args: Any, kwargs: Any) -> Iterator[tuple[Any, Any]]:
    """Ways to tell a call the default dtype of its time: as a factory, as arithmetic on integers, and as `where`."""
    dtype = step.default_dtype
    if not tensors_in(args) or name_of(step.func) in ("tensor", "as_tensor", "asarray"):
        yield args, {**kwargs, "dtype": next(iter(step.made.values())).dtype}
    yield map_leaves(_integers_as(dtype), args), kwargs
    yield [torch.tensor(arg, dtype=dtype) if type(arg) is float else arg for arg in args], kwargs


def _compares_in_default_dtype(step: Step, args: Any) -> bool:
    """As `integers > 0.5` does, whose result does not show it."""
    is_comparison = any(recipe.dtype == torch.bool for recipe in step.made.values()) and float in map(type, args)
    return is_comparison and step.default_dtype != torch.get_default_dtype()


def _integers_as(dtype: torch.dtype) -> Any:
    def cast(leaf: Any) -> Any:
        is_integer = isinstance(leaf, Tensor) and not (leaf.is_floating_point() or leaf.is_complex())
        return leaf.to(dtype) if is_integer else leaf

    return cast
