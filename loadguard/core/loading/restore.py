"""`loadguard.restore`: the repair on request, from recipes or from a twin."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch import nn

from loadguard.core.loading.audit import components
from loadguard.core.loading.rebuild import build_twin, recipes_from
from loadguard.core.loading.repair import RESTORE, Repair
from loadguard.core.model.fill import device_finder, fill
from loadguard.core.model.slots import ATTRIBUTE, NON_PERSISTENT, PARAMETER, slots
from loadguard.core.model.ties import Ties
from loadguard.core.model.unfilled import lacks_value
from loadguard.core.tensors import plain_torch
from loadguard.refusal import refuse
from loadguard.report import Finding, LoadError


def restore(model_or_pipeline: Any, build: Callable[[], Any] | None) -> None:
    twins = components(build_twin(build)) if build is not None else {}
    refused: list[Finding] = []
    for component, model in components(model_or_pipeline).items():
        where = component or type(model).__name__
        with plain_torch():
            copied = _copy_from_twin(model, twins[component], where) if component in twins else []
        try:
            Repair(model, RESTORE).finish(done=copied)
        except LoadError as error:
            refused += [finding._replace(where=where) for finding in error.findings]
    refuse(refused)


def _copy_from_twin(model: nn.Module, twin: nn.Module, where: str) -> list[Finding]:
    held, twin_held = slots(model), slots(twin)
    shapes = {slot.name: slot.tensor.shape for slot in held if slot.kind != ATTRIBUTE}
    if misfits := [slot.name for slot in twin_held if shapes.get(slot.name, slot.tensor.shape) != slot.tensor.shape]:
        remedy = "Give build() the arguments that the model was built with."
        raise LoadError(Finding("mismatch", name, "has another shape in the twin", remedy, where) for name in misfits)
    repairs = Ties(twin_held).retie(held)
    held = slots(model)
    # Garbage cannot be told by its values, so every non-persistent buffer that is not random is computed again.
    suspects = [s for s in held if s.kind == NON_PERSISTENT or (s.kind != PARAMETER and lacks_value(s.tensor))]
    return repairs + fill(recipes_from(twin_held, suspects), device_finder(held))
