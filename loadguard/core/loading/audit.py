"""Looking a model or pipeline over, without changing it."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from loadguard.core.loading.forward_check import find_copied_markers
from loadguard.core.model.slots import PARAMETER, Slot, slots
from loadguard.core.model.unfilled import findings_for, is_recomputed, unfilled_slots
from loadguard.core.saving import offload_files
from loadguard.core.tensors import plain_torch, storages_of
from loadguard.report import Finding


def components(model_or_pipeline: Any) -> dict[str, nn.Module]:
    """The modules of a pipeline by component name, or a lone module under ""."""
    if isinstance(model_or_pipeline, nn.Module):
        return {"": model_or_pipeline}
    parts = getattr(model_or_pipeline, "components", None)
    parts = parts if isinstance(parts, Mapping) else getattr(model_or_pipeline, "__dict__", {})
    found = {name: part for name, part in parts.items() if isinstance(part, nn.Module)}
    if not found:
        raise TypeError(f"expected a torch.nn.Module or a pipeline of them, got {type(model_or_pipeline).__name__}")
    return found


def tensor_findings(model: nn.Module, where: str, *, deep: bool) -> list[Finding]:
    with plain_torch():
        held = slots(model)
        find_copied_markers(held)
        unfilled = unfilled_slots(model, held)
        empty = {slot.name for slot in (*unfilled, *filter(is_recomputed, held))}
        on_disk = offload_files.readers(model) if deep else {}
        filled = [slot for slot in held if slot.name not in empty and id(slot.tensor) not in on_disk] if deep else []
        return findings_for(unfilled, where) + _bad_values(filled, where)


def _bad_values(held: list[Slot], where: str) -> list[Finding]:
    findings = []
    extremes: dict[int, Tensor] = {}
    for slot in held:
        if id(slot.tensor) not in extremes:
            extremes[id(slot.tensor)] = _extremes(slot.tensor)
        ends = extremes[id(slot.tensor)]
        remedy = "Check the checkpoint, and the dtype it is loaded in."
        if ends.isnan().any():
            findings.append(Finding("nan", slot.name, "holds NaN", remedy, where))
        elif slot.kind == PARAMETER and ends.isinf().any():  # masks and observers hold infinities by design
            findings.append(Finding("inf", slot.name, "holds an infinite value", remedy, where))
    return findings


def _extremes(tensor: Tensor) -> Tensor:
    """The smallest and largest values: NaN and infinity show in them, and no mask the size of the tensor is needed."""
    ends = []
    for part, storage in storages_of(tensor):
        if part.is_meta or not (part.numel() and storage.nbytes()):
            continue
        part = torch.view_as_real(part.resolve_conj()) if part.is_complex() else part
        if part.is_floating_point():
            ends += [float(end) for end in torch.aminmax(part if part.element_size() > 1 else part.half())]
    return torch.tensor(ends, dtype=torch.float64)
