"""Slots that have no value, and which of them are meant to be that way."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from torch import Tensor, nn

from loadguard.core.model import markers, shards
from loadguard.core.model.slots import ATTRIBUTE, PARAMETER, SAVED, Slot, all_modules
from loadguard.core.notes import note_of
from loadguard.core.recording.recipe import Recipe, recorded, was_written_unseen
from loadguard.core.tensors import is_on_meta
from loadguard.report import Finding


def lacks_value(tensor: Tensor) -> bool:
    return is_on_meta(tensor) if tensor.is_meta else markers.is_unfilled(tensor)


def doubt_about(slot: Slot) -> str:
    """Why a recorded buffer or attribute may have another value in an eager build, if it may."""
    if slot.kind == PARAMETER:
        return ""
    note = note_of(local := shards.local_of(slot.tensor))
    is_changed = note.token is not None and was_written_unseen(local, note)
    return note.doubt or ("changed after the meta context had ended" if is_changed else "")


def recipe_of(slot: Slot) -> Recipe | None:
    return None if doubt_about(slot) else recipe_in(slot.tensor)


def recipe_in(tensor: Tensor) -> Recipe | None:
    if shards.is_shard(tensor):
        return shards.recipe_for(tensor)
    return recorded(tensor) if tensor.is_meta else note_of(tensor).recipe


def is_intended(slot: Slot) -> bool:
    return slot.kind == ATTRIBUTE and note_of(slot.tensor).is_intended


def unfilled_slots(model: nn.Module, held: list[Slot]) -> list[Slot]:
    """The slots without a value, less those that are fetched or recomputed on each call."""
    found = [slot for slot in held if lacks_value(slot.tensor) and not _needs_none(slot)]
    if any(slot.tensor.is_meta for slot in found) and (offloaded := offloaded_modules(model)):
        away = {id(slot.tensor) for slot in found if slot.kind in SAVED and id(slot.module) in offloaded}
        found = [
            slot
            for slot in found
            if not (id(slot.module) in offloaded and (id(slot.tensor) in away or isinstance(slot.tensor, nn.Parameter)))
        ]
    return found


def _needs_none(slot: Slot) -> bool:
    if slot.kind == PARAMETER:
        return False
    # Whoever has written to part of a buffer is filling it, as a cache is filled.
    return is_recomputed(slot) or is_intended(slot) or markers.is_partly_written(slot.tensor)


def is_recomputed(slot: Slot) -> bool:
    """The `weight` that weight_norm, spectral_norm or pruning sets in a pre-hook."""
    hooks = slot.module._forward_pre_hooks.values() if slot.kind == ATTRIBUTE else ()
    return any(slot.key in (getattr(hook, "name", None), getattr(hook, "_tensor_name", None)) for hook in hooks)


def offloaded_modules(model: nn.Module) -> set[int]:
    """The ids of the modules whose weights a hook fetches for each call."""
    found: set[int] = set()
    for module in [module for module in all_modules(model) if "_hf_hook" in vars(module)]:
        for hook in _flattened(module._hf_hook):
            if getattr(hook, "offload", False):
                found.update(map(id, module.modules() if getattr(hook, "place_submodules", False) else [module]))
    return found


def _flattened(hook: Any) -> list[Any]:
    return [] if hook is None else [hook, *(x for inner in getattr(hook, "hooks", ()) for x in _flattened(inner))]


def findings_for(unfilled: Iterable[Slot], where: str) -> list[Finding]:
    findings = []
    for slot in unfilled:
        kind, state = ("meta", "on the meta device") if slot.tensor.is_meta else ("unfilled", "uninitialised memory")
        if slot.kind in SAVED:
            cause, remedy = f"{state}, never loaded", "Load a checkpoint that has these keys, or initialise them."
        elif doubt := doubt_about(slot):
            cause, remedy = f"{state}, in no checkpoint, and {doubt}", "Fill it yourself, or build on a real device."
        elif type(slot) is not Slot:  # nothing can put a value there
            cause, remedy = f"{state}, and in no checkpoint", "Register it as a buffer, or make it on a real device."
        elif recipe_of(slot) is not None:
            cause, remedy = f"{state}, and in no checkpoint", "Call loadguard.restore(model)."
        else:
            cause = f"{state}, in no checkpoint, and made or changed where nothing was recorded"
            remedy = 'Build under torch.device("meta") after loadguard.install(), or call restore(model, build).'
        findings.append(Finding(kind, slot.name, cause, remedy, where))
    return findings
