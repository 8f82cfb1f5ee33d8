"""Filling holes with what the model's own constructor computes."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from loadguard.core import canary
from loadguard.core.holes import find_holes, lacks_value, recipe_of
from loadguard.core.log import Ref
from loadguard.core.replay import replay
from loadguard.core.slots import NON_PERSISTENT, PARAMETER, SAVED, Slot
from loadguard.core.tensors import CPU, empty_like, like, plain_torch, storage_of
from loadguard.report import Finding, LoadError

DeviceOf = Callable[[Slot], torch.device]


def device_finder(held: list[Slot]) -> DeviceOf:
    """Where a restored tensor belongs: where it is already, or else with the nearest real weights."""
    nearest: dict[str, torch.device] = {}

    def device_of(slot: Slot) -> torch.device:
        if not slot.tensor.is_meta:
            return slot.tensor.device
        if not nearest:
            for other in held:
                if other.kind == PARAMETER and not other.tensor.is_meta:
                    path = other.name
                    while path and (path := path.rpartition(".")[0]) not in nearest:
                        nearest[path] = other.tensor.device
            nearest.setdefault("", CPU)
        path = slot.name
        while path not in nearest:
            path = path.rpartition(".")[0]
        return nearest[path]

    return device_of


def fill(recipes: list[tuple[Slot, Ref]], device_of: DeviceOf) -> list[Finding]:
    """Compute each recipe and put it in its slot, keeping what the slots share."""
    repairs = []
    moved: dict[tuple[int, torch.device], Any] = {}
    done: dict[int, Tensor] = {}
    with plain_torch():
        for (slot, ref), storage in zip(recipes, _compute(recipes), strict=True):
            if id(slot.tensor) not in done:
                device = device_of(slot)
                if (ref.token, device) not in moved:
                    as_bytes = torch.empty(0, dtype=torch.uint8).set_(storage)
                    moved[ref.token, device] = as_bytes.to(device).untyped_storage()
                done[id(slot.tensor)] = deliver(slot.tensor, ref.view(moved[ref.token, device]))
            slot.put(done[id(slot.tensor)])
            if ref.is_drawn:
                repairs.append(Finding("drawn", slot.name, "random by design and not in the checkpoint, drawn afresh"))
            else:
                repairs.append(Finding("restored", slot.name, "restored to what the constructor computes"))
    return repairs


def _compute(recipes: list[tuple[Slot, Ref]]) -> list[Any]:
    try:
        return replay([ref for _, ref in recipes])
    except (RuntimeError, IndexError, ValueError) as error:  # a meta kernel checks less than a real one
        cause = f"the constructor's calls fail when they are repeated on real tensors ({error})"
        remedy = "Build the model on a real device."
        culprits = [slot for slot, ref in recipes if _fails(ref)] or [slot for slot, _ in recipes]
        raise LoadError(Finding("meta", slot.name, cause, remedy) for slot in culprits) from error


def _fails(ref: Ref) -> bool:
    try:
        replay([ref])
    except (RuntimeError, IndexError, ValueError):
        return True
    return False


def deliver(tensor: Tensor, value: Tensor) -> Tensor:
    """What takes the place of `tensor`. A real one is written to, since an optimizer or a view may hold it."""
    if tensor.is_meta or tensor.shape != value.shape:
        return like(tensor, value.to(tensor.dtype))
    with torch.inference_mode(tensor.is_inference()), torch.no_grad():
        tensor.copy_(value)
    return tensor


def mend(
    model: nn.Module, held: list[Slot], *, draw: tuple[str, ...] = (), device_of: DeviceOf | None = None
) -> tuple[list[Finding], list[Slot]]:
    """Restore every buffer and attribute that can be, and return the repairs and the holes that are left.

    Random ones are restored only if their kind is in `draw`, since the user may yet fill them and expects the random
    generator to be where it was. A model that is all on meta stays there unless `device_of` is given.
    """
    holes = find_holes(model, held)
    if not holes:
        return [], []
    weights = [slot.tensor for slot in held if slot.kind == PARAMETER]
    if device_of is None and weights and all(tensor.is_meta for tensor in weights):
        return [], holes
    awaited = {id(storage_of(slot.tensor)) for slot in holes if slot.kind == PARAMETER}
    recipes, unrecorded = [], []
    for slot in holes:
        # A view of a weight is restored with that weight, and saved buffers may come with the weights that are due.
        if id(storage_of(slot.tensor)) in awaited or (slot.kind in SAVED and awaited and device_of is None):
            continue
        ref = recipe_of(slot.tensor)
        if ref is None:
            unrecorded.append(slot)
        elif not ref.is_drawn or slot.kind in draw:
            recipes.append((slot, ref))
    device_of = device_of or device_finder(held)
    repairs = fill(recipes, device_of) if recipes else []
    repairs += _ask_modules([slot for slot in unrecorded if slot.kind == NON_PERSISTENT], device_of)
    if not repairs:
        return [], holes
    mended = {repair.name for repair in repairs}
    return repairs, [slot for slot in holes if slot.name not in mended]


def _ask_modules(buffers: list[Slot], device_of: DeviceOf) -> list[Finding]:
    """Use a module's own hook for refilling its buffers, the convention that timm follows."""
    buffers = [slot for slot in buffers if callable(getattr(slot.module, "init_non_persistent_buffers", None))]
    if not buffers:
        return []
    with plain_torch():
        for slot in buffers:
            if slot.tensor.is_meta:
                slot.put(blank(slot.tensor, device_of(slot)))
        for module in {id(slot.module): slot.module for slot in buffers}.values():
            module.init_non_persistent_buffers()
    refilled = [slot for slot in buffers if not lacks_value(slot.now().tensor)]
    return [Finding("restored", slot.name, "refilled by its module") for slot in refilled]


def blank(tensor: Tensor, device: torch.device) -> Tensor:
    """Uninitialised memory for a meta tensor, marked as such."""
    real = like(tensor, empty_like(tensor.detach(), device))
    canary.plant(real, recipe_of(tensor))
    return real
