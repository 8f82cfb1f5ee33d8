"""Answering a call that needs the values of meta tensors, such as `.item()`, by computing them."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from loadguard.core.call_stack import constructors_running
from loadguard.core.notes import note_of, note_on
from loadguard.core.recording.recipe import Recipe, record_value, recorded
from loadguard.core.recording.replay import replay, steps_for
from loadguard.core.recording.torch_calls import map_leaves, name_of, tensors_in, written
from loadguard.core.tensors import CPU, SMALL_BYTES, names_meta, storage_of, unobserved
from loadguard.report import Finding, LoadError, load_error_like


def is_worth_answering(operands: list[Tensor], error: Exception) -> bool:
    """Whether to repeat a failed call on real tensors. A dry run, or a mistake in the shapes, must stay cheap."""
    lacks_values = isinstance(error, NotImplementedError) or "meta" in str(error).lower()
    if lacks_values and constructors_running():
        return True
    recipes = [recipe for tensor in operands if tensor.is_meta and (recipe := recorded(tensor))]
    computed = [result for step in steps_for(recipe.step for recipe in recipes) for result in step.results]
    return all(recipe.nbytes <= SMALL_BYTES for recipe in (*recipes, *computed))


def answer(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any], error: Exception | None = None) -> Any:
    """Run the call on the values of its recorded meta operands. `error` is what the meta kernel raised."""
    known = [(t, recipe) for t in tensors_in((args, kwargs)) if t.is_meta and (recipe := recorded(t))]
    recipes = [recipe for _, recipe in known]
    if _draws_much(recipes):
        shapes = ", ".join(str(tuple(recipe.shape)) for recipe in recipes)
        cause = "needs the values of a large randomly initialised tensor, which is on the meta device"
        remedy = "Load the weights first, or build the model on a real device."
        findings = [Finding("meta", f"{name_of(func)}() of a tensor of shape {shapes}", cause, remedy)]
        raise (load_error_like(error, findings) if error else LoadError(findings)) from error
    with unobserved():
        computed = replay(recipes)
        values = {id(tensor): recipe.view(data) for (tensor, recipe), data in zip(known, computed, strict=True)}
        is_read = not written(func, args, kwargs)
        args, kwargs = map_leaves(lambda x: CPU if names_meta(x) else values.get(id(x), x), (args, kwargs))
        result = func(*args, **kwargs)
        for (tensor, recipe), data in zip(known, computed, strict=True) if is_read else ():
            note, shares = note_of(tensor), _points_into(result, data)
            if shares or recipe.nbytes <= SMALL_BYTES:
                record_value(storage_of(tensor), data, recipe.token, note.version)  # the next read starts from here
            if shares:
                note.shared = data
        return result


def _draws_much(recipes: list[Recipe]) -> bool:
    """Whether computing them would draw a large random tensor, which is in all likelihood a weight."""
    drawing = [step for step in steps_for(recipe.step for recipe in recipes) if step.draws and step.pinned is None]
    return any(result.nbytes > SMALL_BYTES for step in drawing for result in step.results)


def _points_into(result: Any, data: Any) -> bool:
    if hasattr(result, "__array_interface__") and not isinstance(result, Tensor):
        return bool(0 <= result.__array_interface__["data"][0] - data.data_ptr() < data.nbytes())
    return any(storage_of(tensor) is data for tensor in tensors_in(result))


def compute_now(tensor: Tensor) -> None:
    """For a copy of shared memory, which may change unseen."""
    if (recipe := recorded(tensor)) is not None:
        record_value(storage_of(tensor), replay([recipe])[0], recipe.token, note_of(tensor).version)


def real_if_shared(leaf: Any) -> Any:
    """Calls on a shared storage run on that memory at once, so that each side sees the other's writes."""
    if not isinstance(leaf, Tensor) or note_on(storage := storage_of(leaf)).shared is None:
        return leaf
    with unobserved():
        return Recipe(leaf, storage.nbytes(), 0, None).view(note_on(storage).shared)
