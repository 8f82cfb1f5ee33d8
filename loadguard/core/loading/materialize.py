"""`loadguard.materialize`: the repair in which every unfilled tensor gets its constructor's initialisation."""

from __future__ import annotations

import operator
import warnings
from collections import Counter
from typing import Any

import torch
from torch import nn

from loadguard.core.keys import saved_key
from loadguard.core.loading.repair import RESTORE, Repair
from loadguard.core.model import shards
from loadguard.core.model.fill import give_memory
from loadguard.core.model.slots import PARAMETER, SAVED, Slot, all_modules, slots
from loadguard.core.model.unfilled import doubt_about, recipe_of, unfilled_slots
from loadguard.core.notes import note_of
from loadguard.core.recording.batches import seed_draws
from loadguard.core.recording.generators import own_generator
from loadguard.core.recording.recorder import off_meta
from loadguard.core.tensors import CPU, plain_torch
from loadguard.refusal import refuse
from loadguard.report import Finding

MATERIALIZE = RESTORE._replace(initialises=lambda slot: True, is_final=True)

_unseeded_calls: Counter[str] = Counter()  # by the ranks that share the model


def materialize(model: nn.Module, device: Any, seed: int | None) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"materialize() takes a torch.nn.Module, got {type(model).__name__}")
    seed = None if seed is None else operator.index(seed)
    with plain_torch():
        place = torch.empty(0, device=torch.device(device)).device  # "cuda" is another device in another thread
        if place.type == "meta":
            raise ValueError("materialize() needs a real device, such as 'cpu' or 'cuda'")
        held = slots(model)
        unfilled = unfilled_slots(model, held)
        refuse(filter(None, (_obstacle(slot, type(model).__name__) for slot in unfilled)))
        # An empty shard counts as filled, and has to name its draw as it does on the other ranks.
        due = {id(slot.tensor) for slot in unfilled}
        candidates = [slot for slot in held if id(slot.tensor) in due or shards.is_shard(slot.tensor)]
        candidates.sort(key=lambda slot: slot.kind != PARAMETER)
        recipes = [(saved_key(slot.name), recipe) for slot in candidates if (recipe := recipe_of(slot))]
        seed_draws(recipes, _fresh_seed(held) if seed is None else seed, replaces=seed is not None)
        blank = [slot for slot in unfilled if slot.kind in SAVED and not _has_values(slot)]
        del held, unfilled, candidates, recipes  # each meta tensor may hold a small real one
    give_memory([slot for slot in blank if not nn.parameter.is_lazy(slot.tensor)], place)
    allowed = {(id(slot.module), slot.key) for slot in blank}
    with off_meta():
        try:
            Repair(model, MATERIALIZE, device=place).finish(awaited=lambda slot: (id(slot.module), slot.key) in allowed)
        finally:
            with plain_torch():
                shards.tell_fsdp(all_modules(model))
        if place != CPU and {slot.tensor.device for slot in slots(model, attributes=False)} <= {CPU, place}:
            model.to(place)


def _has_values(slot: Slot) -> bool:
    return (recipe := recipe_of(slot)) is not None and recipe.step is not None


def _obstacle(slot: Slot, where: str) -> Finding | None:
    """Why a saved tensor cannot be initialised. Known before anything is drawn, which may take minutes."""
    if slot.kind not in SAVED or not (nn.parameter.is_lazy(slot.tensor) or slot.tensor.numel()):
        return None
    kind = "meta" if slot.tensor.is_meta else "unfilled"
    if doubt := doubt_about(slot) or note_of(shards.local_of(slot.tensor)).doubt:
        return Finding(kind, slot.name, doubt, "Load it or initialise it yourself, or build on a real device.", where)
    if recipe_of(slot) is None:
        remedy = 'Build and initialise it under torch.device("meta"), after loadguard.install() and before sharding.'
        return Finding(kind, slot.name, "made or changed where nothing was recorded", remedy, where)
    if not _has_values(slot):
        return Finding(kind, slot.name, "left uninitialised by its constructor", "Initialise it there.", where)
    return None


def _fresh_seed(held: list[Slot]) -> int:
    """It follows the global seed. Of the ranks that share a model, the first to ask decides, and none waits."""
    seed = int(torch.empty((), dtype=torch.int64, device=CPU).random_(generator=own_generator()))
    meshes = {id(s.tensor.device_mesh): s.tensor.device_mesh for s in held if shards.is_shard(s.tensor)}
    ranks = sorted({rank for mesh in meshes.values() for rank in mesh.mesh.flatten().tolist()})
    if len(ranks) < 2 or torch.distributed.get_backend() == "fake":
        return seed
    group = f"{ranks[0]}-{ranks[-1]}-{len(ranks)}"
    _unseeded_calls[group] += 1
    store = torch.distributed.distributed_c10d._get_default_store()
    agreed = int(store.compare_set(f"loadguard/seed/{group}/{_unseeded_calls[group]}", "", str(seed)))
    if agreed != seed:
        message = (
            "The ranks are not seeded alike, so materialize() took another rank's seed. Pass seed= to repeat a run."
        )
        warnings.warn(message, RuntimeWarning, stacklevel=4)
    return agreed
