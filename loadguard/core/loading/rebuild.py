"""Values from a second build of the model, its twin, for when the first was not recorded."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

from loadguard.core import per_thread
from loadguard.core.model.slots import SAVED, Slot
from loadguard.core.model.unfilled import is_intended, lacks_value, recipe_of
from loadguard.core.notes import writable_note
from loadguard.core.recording.generators import global_generator_untouched
from loadguard.core.recording.recipe import Recipe, stand_in
from loadguard.core.recording.recorder import Recorder
from loadguard.core.tensors import META, plain_torch, storage_of


def build_twin(build: Callable[[], Any]) -> Any:
    """Build on meta, recorded whether or not loadguard is installed."""
    with per_thread.originals(), META, global_generator_untouched(), Recorder():
        return build()


def recipes_from(twin: list[Slot], wanted: Iterable[Slot], *, draws: bool = False) -> list[tuple[Slot, Recipe]]:
    """None for a view of a weight. Unless `draws`, none for a tensor that has a value and is random by design."""
    by_name = {slot.name: slot for slot in twin}
    recipes = []
    with plain_torch():
        weights = {id(storage_of(slot.tensor)) for slot in twin if slot.kind in SAVED}
        for slot in wanted:
            other = by_name.get(slot.name)
            if other is not None and is_intended(other):
                writable_note(storage_of(slot.tensor)).is_intended = slot.tensor.is_meta
            elif other is None or other.tensor.shape != slot.tensor.shape or storage_of(other.tensor) is None:
                continue
            elif other.kind in SAVED or id(storage_of(other.tensor)) not in weights:
                recipe = recipe_of(other if other.tensor.is_meta else other.holding(stand_in(other.tensor)))
                if recipe is not None and (draws or lacks_value(slot.tensor) or not recipe.is_drawn):
                    recipes.append((slot, recipe))
    return recipes
