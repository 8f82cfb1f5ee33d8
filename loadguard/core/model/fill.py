"""Filling slots with what the model's own constructor computes."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from loadguard.core.model import markers
from loadguard.core.model.slots import PARAMETER, Slot
from loadguard.core.model.unfilled import doubt_about, lacks_value, recipe_of
from loadguard.core.notes import writable_note
from loadguard.core.recording.recipe import Recipe
from loadguard.core.recording.replay import REPLAY_ERRORS, replay
from loadguard.core.tensors import CPU, is_addressable, is_dense, like, plain_torch, storage_of
from loadguard.report import Finding

DeviceOf = Callable[[Slot], torch.device]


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
    repairs = []
    moved: dict[tuple[int, torch.device], Any] = {}
    done: dict[int, Tensor] = {}
    with plain_torch():
        try:
            computed = replay([recipe for _, recipe in recipes])
        except REPLAY_ERRORS:
            recipes = [(slot, recipe) for slot, recipe in recipes if _can_replay(slot, recipe)]
            computed = replay([recipe for _, recipe in recipes])
        for (slot, recipe), storage in zip(recipes, computed, strict=True):
            if id(slot.tensor) not in done:
                device = device_of(slot)
                if is_addressable(device) and (recipe.token, device) not in moved:
                    as_bytes = torch.empty(0, dtype=torch.uint8).set_(storage)
                    moved[recipe.token, device] = as_bytes.to(device).untyped_storage()
                value = recipe.view(moved.get((recipe.token, device), storage)).to(device)
                done[id(slot.tensor)] = deliver(slot.tensor, value)
            slot.put(done[id(slot.tensor)])
            if recipe.is_drawn:
                repairs.append(Finding("drawn", slot.name, "random by design and not in the checkpoint, drawn afresh"))
            else:
                repairs.append(Finding("restored", slot.name, "restored to what the constructor computes"))
    return repairs


def _can_replay(slot: Slot, recipe: Recipe) -> bool:
    try:
        replay([recipe])
    except REPLAY_ERRORS as error:
        writable_note(storage_of(slot.tensor)).doubt = f"its constructor's calls cannot be repeated ({error})"
        return False
    return True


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
    if is_marked and (doubt := doubt_about(slot)):
        writable_note(storage_of(new)).doubt = doubt
    return is_marked
