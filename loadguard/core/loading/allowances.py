"""What `allow` covered when a slot was left unfilled, kept for the forward passes and moves that come later."""

from __future__ import annotations

from collections.abc import Iterable

from torch.utils.weak import WeakIdKeyDictionary

from loadguard.core.model.slots import PARAMETER, Slot
from loadguard.core.model.unfilled import findings_for
from loadguard.refusal import EVERYTHING, allowed_patterns, is_named, refuse

_by_module = WeakIdKeyDictionary()  # module -> key -> whether it was named, and not just covered by "*"


def remember(unfilled: Iterable[Slot]) -> None:
    patterns = allowed_patterns()
    for slot in unfilled if patterns else ():
        if (named := is_named(slot.name, patterns)) or EVERYTHING in patterns:
            _by_module.setdefault(slot.module, {})[slot.key] = named


def patterns_for(slot: Slot) -> tuple[str, ...]:
    """It may have another name by now, in a model that was built around its own."""
    was_named = _by_module.get(slot.module, {}).get(slot.key) if _by_module else None
    return (*allowed_patterns(), *(() if was_named is None else [slot.name if was_named else EVERYTHING]))


def refuse_unfilled(unfilled: Iterable[Slot], where: str, like: BaseException | None = None) -> None:
    due = [slot for slot in unfilled if not is_named(slot.name, patterns_for(slot))]
    is_warning = all(EVERYTHING in patterns_for(slot) for slot in due)
    findings = findings_for(due, where)
    if like is not None:
        findings = [finding._replace(remedy=f"{finding.remedy} ({like})") for finding in findings]
    # Only a weight is initialised once it is allowed.
    fails_anyway = like is not None and any(slot.kind != PARAMETER and slot.tensor.is_meta for slot in due)
    refuse(findings, [EVERYTHING] if is_warning else [], like, fails_anyway=fails_anyway)
