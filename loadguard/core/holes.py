"""Tensors that have no value, and which of them are meant to be that way."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from torch import Tensor, nn

from loadguard.core import canary
from loadguard.core.log import Ref, ref_of
from loadguard.core.slots import ATTRIBUTE, SAVED, Slot, all_modules
from loadguard.core.tensors import storage_of
from loadguard.report import Finding


def lacks_value(tensor: Tensor) -> bool:
    return bool(tensor.is_meta) or canary.is_unfilled(tensor)


def recipe_of(tensor: Tensor) -> Ref | None:
    return ref_of(tensor) if tensor.is_meta else canary.recipe_of(tensor)


def mark_intended(tensor: Tensor) -> None:
    """Note that a constructor itself names the meta device for this tensor, so an eager build has it there too."""
    if tensor.is_meta and (storage := storage_of(tensor)) is not None:
        storage._loadguard_intended = True


def is_intended(slot: Slot) -> bool:
    return slot.kind == ATTRIBUTE and hasattr(storage_of(slot.tensor), "_loadguard_intended")


def find_holes(model: nn.Module, held: list[Slot]) -> list[Slot]:
    """The slots without a value, less those that are fetched or recomputed on each call."""
    holes = [slot for slot in held if lacks_value(slot.tensor) and not (is_recomputed(slot) or is_intended(slot))]
    if any(slot.tensor.is_meta for slot in holes) and (offloaded := offloaded_modules(model)):
        away = {id(slot.tensor) for slot in holes if slot.kind in SAVED and id(slot.module) in offloaded}
        holes = [
            slot
            for slot in holes
            if not (id(slot.module) in offloaded and (id(slot.tensor) in away or isinstance(slot.tensor, nn.Parameter)))
        ]
    return holes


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


def hole_findings(holes: Iterable[Slot], where: str) -> list[Finding]:
    findings = []
    for slot in holes:
        kind, state = ("meta", "on the meta device") if slot.tensor.is_meta else ("unfilled", "uninitialised memory")
        if slot.kind in SAVED:
            cause, remedy = f"{state}, never loaded", "Load a checkpoint that has these keys, or initialise them."
        elif recipe_of(slot.tensor) is not None:
            cause, remedy = f"{state}, and in no checkpoint", "Call loadguard.restore(model)."
        else:
            cause = f"{state}, in no checkpoint, and made or changed where nothing was recorded"
            remedy = 'Build under torch.device("meta") after loadguard.install(), or call restore(model, build).'
        findings.append(Finding(kind, slot.name, cause, remedy, where))
    return findings
