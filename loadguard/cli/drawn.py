"""The tensors of a load that no checkpoint filled, and the keys that reached no tensor."""

from __future__ import annotations

import re
import shlex
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from loadguard.cli.fingerprint.sketch import noise
from loadguard.core.loading.account import account_of
from loadguard.core.loading.audit import components
from loadguard.core.model.slots import SAVED, Slot
from loadguard.refusal import covering, matches
from loadguard.report import Finding

_WRAPPERS = re.compile(r"\.(base_layer|original_module)(?=\.)")  # where peft moves a layer


class Accounts(NamedTuple):
    """What the guarded loaders said, under the names of the fingerprint."""

    drawn: set[str]
    asked_for: set[str]  # the head of another class than the one that saved the model
    unused: list[str]


def accounts(model_or_pipeline: Any, names: Iterable[str]) -> Accounts:
    drawn, asked_for, unused = set(), set(), []
    for component, root in components(model_or_pipeline).items():
        place = f"{component}/" if component else ""
        for path, module in root.named_modules():
            if hasattr(type(module), "from_pretrained") and (account := account_of(module)):
                prefix = f"{place}{path}." if path else place
                drawn |= {prefix + name for name in account.drawn}
                unused += [place + key for key in account.unused]
                saved_as = getattr(module.config, "architectures", [type(module).__name__])  # diffusers has no heads
                if type(module).__name__ not in (saved_as or ()):
                    asked_for |= {prefix + name for name in account.new_head}
    spellings = {name: {name, _WRAPPERS.sub("", name)} for name in names}
    drawn, asked_for = ({name for name in spellings if spellings[name] & each} for each in (drawn, asked_for))
    replaced = {name for name in drawn if ".original_module." in name}  # the adapter has brought its own
    return Accounts(drawn, asked_for | replaced, unused)


def judge(drawn: Mapping[str, Slot], found: Accounts, allowed: tuple[str, ...]) -> tuple[list[Finding], list[Finding]]:
    """Findings and notes."""

    def is_allowed(name: str) -> bool:
        return matches(name, allowed) or matches(name.partition("/")[2], allowed)

    excused = {id(slot.tensor) for name, slot in drawn.items() if name in found.asked_for or is_allowed(name)}
    findings, notes = [], []
    for name, slot in drawn.items():
        if slot.kind in SAVED and id(slot.tensor) not in excused:
            findings.append(Finding("drawn", name, "not in the checkpoint, so drawn afresh on every load"))
        else:
            notes.append(Finding("drawn", name, "drawn afresh on every load, so not compared"))
    cause = "in the checkpoint, but not used by the model"
    notes += [Finding("unused", key, cause) for key in found.unused if not is_allowed(key)]
    return advised(findings), notes


def advised(findings: list[Finding]) -> list[Finding]:
    options = " ".join(f"--allow {shlex.quote(pattern)}" for pattern in covering(findings))
    return [each._replace(remedy=f"{each.remedy} To accept this, pass {options}".lstrip()) for each in findings]


def fix(drawn: Iterable[Slot]) -> None:
    """Give drawn tensors fixed values, so that the outputs do not depend on the library's initialisation."""
    for tensor in (slot.tensor.data for slot in drawn if not slot.tensor.is_meta):
        if not tensor.is_floating_point():
            tensor.zero_()
        elif tensor.dim() > 1:
            tensor.copy_(noise(tensor.shape) / max(tensor[:1].numel(), 1) ** 0.5)
        else:
            tensor.copy_(1 + noise(tensor.shape) / 8)  # it may be a scale or a variance
