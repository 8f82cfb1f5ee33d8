"""Filling slots with what the model's own constructor computes."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from loadguard.core.model import markers, shards
from loadguard.core.model.hand_over import swapped
from loadguard.core.model.slots import PARAMETER, Slot
from loadguard.core.model.unfilled import doubt_about, lacks_value, recipe_of
from loadguard.core.notes import note_of, writable_note
from loadguard.core.recording.batches import independent
from loadguard.core.recording.recipe import Recipe
from loadguard.core.recording.replay import REPLAY_ERRORS, replay, steps_for
from loadguard.core.tensors import CPU, SMALL_BYTES, is_addressable, is_dense, like, plain_torch, storage_of
from loadguard.report import Finding

DeviceOf = Callable[[Slot], torch.device]

_RESTORED = Finding("restored", "", "restored to what the constructor computes")
_DRAWN = Finding("drawn", "", "random by design and not in the checkpoint, drawn afresh")
_INITIALISED = Finding("initialised", "", "initialised as its constructor does")


class _Job(NamedTuple):
    slot: Slot
    recipe: Recipe
    device: torch.device


def place_of(device_map: Mapping[str, Any] | None, name: str) -> str:
    """What a device map says of a tensor or module: "disk", a device, or "" if nothing."""
    while device_map and name and name not in device_map:
        name = name.rpartition(".")[0]
    return str((device_map or {}).get(name, ""))


def device_finder(held: Iterable[Slot], device_map: Mapping[str, Any] | None = None) -> DeviceOf:
    """Where a restored tensor belongs: where it is already, where the map says, or with the nearest real weights."""
    nearest: dict[str, torch.device] = {}
    weights = (other for other in held if other.kind == PARAMETER and not other.tensor.is_meta)

    def device_of(slot: Slot) -> torch.device:
        if not slot.tensor.is_meta:
            return slot.tensor.device
        if place := place_of(device_map, slot.name):
            # A bare number is a device of whichever accelerator torch has.
            return CPU if place == "disk" else torch.device(int(place) if place.isdigit() else place)
        owner = slot.name.rpartition(".")[0]
        while owner not in nearest and (other := next(weights, None)):
            path = other.name
            while path and (path := path.rpartition(".")[0]) not in nearest:
                nearest[path] = other.tensor.device
        while owner and owner not in nearest:
            owner = owner.rpartition(".")[0]
        return nearest.get(owner, CPU)

    return device_of


def fill(recipes: list[tuple[Slot, Recipe]], device_of: DeviceOf) -> list[Finding]:
    """Compute each recipe and put it in its slot, keeping what the slots share. One that fails leaves a doubt."""
    if not recipes:
        return []
    with plain_torch():
        sharded: dict[int, list[_Job]] = {}  # each on its own, so that there is one whole tensor at a time
        plain: list[_Job] = []
        for slot, recipe in recipes:
            jobs = sharded.setdefault(id(slot.tensor), []) if shards.is_shard(slot.tensor) else plain
            jobs.append(_Job(slot, recipe, device_of(slot)))
        batches = _batches(plain)
    if sharded or not _is_worth_threads(plain):
        return [repair for batch in (*sharded.values(), *batches) for repair in _fill_batch(batch)]
    pool = ThreadPoolExecutor(torch.get_num_threads())  # torch draws on one core, and lets go of the GIL
    try:
        batches.sort(key=_bytes_in, reverse=True)
        return [repair for repairs in pool.map(_fill_batch, batches) for repair in repairs]
    finally:
        pool.shutdown(cancel_futures=True)


def _batches(jobs: list[_Job]) -> list[list[_Job]]:
    """Jobs that depend on each other stay together, and small ones share the fixed cost of a replay."""
    batches: list[list[_Job]] = []
    room = 0
    for positions in independent([job.recipe for job in jobs]):
        group = [jobs[at] for at in positions]
        if (size := _bytes_in(group)) >= room:
            batches.append([])
            room = SMALL_BYTES
        batches[-1] += group
        room -= size
    return batches


def _bytes_in(jobs: list[_Job]) -> int:
    return sum(job.recipe.nbytes for job in jobs)


def _is_worth_threads(jobs: list[_Job]) -> bool:
    if torch.get_num_threads() == 1 or sum(job.recipe.nbytes for job in jobs if job.recipe.is_drawn) < SMALL_BYTES:
        return False
    draws = (step for step in steps_for(job.recipe.step for job in jobs) if step.draws and step.pinned is None)
    are_seeded = all(step.own_seed is not None or step.seed is not None for step in draws)
    return are_seeded and all(is_addressable(job.device) for job in jobs)


def _fill_batch(jobs: list[_Job]) -> list[Finding]:
    moved: dict[tuple[int, torch.device], Any] = {}
    done: dict[int, Tensor] = {}
    is_asked_for = any(step.own_seed is not None for step in steps_for(job.recipe.step for job in jobs))
    how_drawn = _INITIALISED if is_asked_for else _DRAWN
    with plain_torch():
        try:
            values = _values_for(jobs)
        except REPLAY_ERRORS:
            jobs = list(filter(_can_replay, jobs))
            values = _values_for(jobs)
        for (slot, recipe, device), value in zip(jobs, values, strict=True):
            if id(slot.tensor) in done:
                pass
            elif shards.is_shard(slot.tensor):
                done[id(slot.tensor)] = _deliver_shard(slot.tensor, value, device)
            else:
                if device != CPU and is_addressable(device):
                    if (recipe.token, device) not in moved:
                        as_bytes = torch.empty(0, dtype=torch.uint8).set_(value.untyped_storage())
                        moved[recipe.token, device] = as_bytes.to(device).untyped_storage()
                    value = recipe.view(moved[recipe.token, device])
                done[id(slot.tensor)] = deliver(slot.tensor, value.to(device))
            slot.put(done[id(slot.tensor)])
    return [(how_drawn if job.recipe.is_drawn else _RESTORED)._replace(name=job.slot.name) for job in jobs]


def _values_for(jobs: list[_Job]) -> list[Tensor]:
    wholes = map(Recipe.view, (job.recipe for job in jobs), replay([job.recipe for job in jobs]))
    return [
        shards.slice_for(job.slot.tensor, whole) if shards.is_shard(job.slot.tensor) else whole
        for job, whole in zip(jobs, wholes, strict=True)
    ]


def _can_replay(job: _Job) -> bool:
    try:
        _values_for([job])
    except REPLAY_ERRORS as error:
        note = writable_note(storage_of(shards.local_of(job.slot.tensor)))
        note.doubt = f"its constructor's calls cannot be repeated ({error})"
        return False
    return True


def _deliver_shard(tensor: Tensor, value: Tensor, device: torch.device) -> Tensor:
    """The same object if torch allows, as after `to_empty`."""
    if not tensor.is_meta:
        deliver(shards.local_of(tensor), value)
        return tensor
    real = like(tensor, torch.empty_like(tensor.detach(), device=device))
    shards.local_of(real).copy_(value)
    vars(real).update(vars(tensor))
    return swapped(tensor, real)


def deliver(tensor: Tensor, value: Tensor) -> Tensor:
    """What takes the place of `tensor`. A real one is written to, since an optimizer or a view may hold it."""
    if tensor.is_meta or tensor.shape != value.shape:
        return like(tensor, value.to(tensor.dtype))
    with torch.inference_mode(tensor.is_inference()), torch.no_grad():
        tensor.copy_(value)
    markers.unmark(tensor)
    return tensor


def ask_modules(buffers: list[Slot], device_of: DeviceOf) -> list[Finding]:
    """Use a module's own hook for refilling its buffers, the convention that timm follows."""
    buffers = [slot for slot in buffers if callable(getattr(slot.module, "init_non_persistent_buffers", None))]
    for slot in buffers:
        give_memory([slot], device_of(slot))
    for module in {id(slot.module): slot.module for slot in buffers}.values():
        module.init_non_persistent_buffers()
    refilled = [slot for slot in buffers if not lacks_value(slot.now().tensor)]
    return [Finding("restored", slot.name, "refilled by its module") for slot in refilled]


def blank(slot: Slot, device: torch.device) -> Tensor:
    """Uninitialised memory for a meta tensor, marked as such."""
    old = slot.tensor
    if type(old) in (Tensor, nn.Parameter) and storage_of(old) is not None and is_dense(old):
        memory = torch.empty_strided(old.shape, old.stride(), dtype=old.dtype, device=device)
    else:  # from meta this runs in Python, and takes ten times as long
        memory = torch.empty_like(old.detach(), device=device)
    mark_successor(slot, real := like(old, memory))
    return real


def give_memory(unfilled: list[Slot], device: torch.device) -> None:
    with plain_torch():
        rooms = {id(slot.tensor): blank(slot, device) for slot in unfilled if slot.tensor.is_meta}
        for slot in unfilled:
            slot.put(rooms.get(id(slot.tensor), slot.tensor))


def mark_successor(slot: Slot, new: Tensor, *, spreads: bool = False) -> bool:
    """Mark the memory that takes the place of an unfilled tensor, with what is known of that one."""
    is_marked = markers.mark(new, recipe_of(slot), spreads=spreads)
    if is_marked and (doubt := doubt_about(slot) or note_of(shards.local_of(slot.tensor)).doubt):
        writable_note(storage_of(shards.local_of(new))).doubt = doubt
    return is_marked
