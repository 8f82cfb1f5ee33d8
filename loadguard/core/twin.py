"""Repair from a second build of the model, for when the first was not recorded."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import nn

from loadguard.core import guard, swaps
from loadguard.core.audit import components
from loadguard.core.holes import hole_findings, is_intended, lacks_value, mark_intended
from loadguard.core.log import Ref, ref_of, stand_in
from loadguard.core.record import Recorder
from loadguard.core.repair import device_finder, fill, mend
from loadguard.core.slots import ATTRIBUTE, NON_PARAMETERS, NON_PERSISTENT, PARAMETER, SAVED, Slot, slots
from loadguard.core.tensors import META, plain_torch, storage_of
from loadguard.core.ties import Ties
from loadguard.report import Finding, LoadError, log_repairs


def build_twin(build: Callable[[], Any]) -> Any:
    """Build on meta, recorded whether or not loadguard is installed."""
    with swaps.unswapped(), torch.random.fork_rng(devices=[]), META, Recorder():
        return build()


def recipes_from(twin: list[Slot], wanted: Iterable[Slot]) -> list[tuple[Slot, Ref]]:
    by_name = {slot.name: slot.tensor for slot in twin}
    intended = {slot.name for slot in twin if is_intended(slot)}
    recipes = []
    with plain_torch():
        for slot in wanted:
            if slot.name in intended:
                mark_intended(slot.tensor)
                continue
            tensor = by_name.get(slot.name)
            if tensor is None or tensor.shape != slot.tensor.shape or storage_of(tensor) is None:
                continue
            if ref := ref_of(tensor if tensor.is_meta else stand_in(tensor)):
                recipes.append((slot, ref))
    return recipes


def restore(model_or_pipeline: Any, build: Callable[[], Any] | None) -> None:
    models = components(model_or_pipeline)
    twins = components(build_twin(build)) if build is not None else {}
    repairs: list[Finding] = []
    findings: list[Finding] = []
    for component, model in models.items():
        where = component or type(model).__name__
        with plain_torch():
            done = _copy_from_twin(model, twins[component], where) if component in twins else []
            held = slots(model)
            mended, holes = mend(model, held, draw=NON_PARAMETERS)
            guard.arm(model, holes)
        repairs += [repair._replace(where=where) for repair in done + mended]
        findings += hole_findings(holes, where)
    log_repairs(repairs)
    if findings:
        raise LoadError(findings)


def _copy_from_twin(model: nn.Module, twin: nn.Module, where: str) -> list[Finding]:
    held, twin_held = slots(model), slots(twin)
    shapes = {slot.name: slot.tensor.shape for slot in held}
    if misfits := [
        s.name for s in twin_held if s.kind != ATTRIBUTE and shapes.get(s.name, s.tensor.shape) != s.tensor.shape
    ]:
        remedy = "Give build() the arguments that the model was built with."
        raise LoadError(Finding("mismatch", name, "has another shape in the twin", remedy, where) for name in misfits)
    ties = Ties(twin_held)
    repairs = ties.retie(held)
    held = slots(model)
    weights = {id(storage_of(slot.tensor)) for slot in twin_held if slot.kind in SAVED}
    views = {slot.name for slot in twin_held if slot.kind not in SAVED and id(storage_of(slot.tensor)) in weights}
    # Garbage cannot be told by its values, so every non-persistent buffer that is not random is computed again.
    suspects = [
        slot
        for slot in held
        if slot.kind != PARAMETER
        and slot.name not in views
        and (slot.kind == NON_PERSISTENT or lacks_value(slot.tensor))
    ]
    recipes = [
        (slot, ref) for slot, ref in recipes_from(twin_held, suspects) if lacks_value(slot.tensor) or not ref.is_drawn
    ]
    return repairs + fill(recipes, device_finder(held))
