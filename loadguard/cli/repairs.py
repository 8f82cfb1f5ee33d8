"""Collecting the repairs that a program relied on."""

from __future__ import annotations

import contextlib
import weakref
from collections import Counter
from collections.abc import Sequence
from typing import Any

from loadguard import report
from loadguard.report import Finding


class _Tables:
    """Stands for a module, and has only the tables in which a slot looks."""


class _Kept:
    """A tensor that loadguard kept through `to_empty`. The program may be about to set it anyway."""

    def __init__(self, repair: Finding, slot: Any) -> None:
        self.repair, self.module, self.key, self.is_assigned = repair, weakref.ref(slot.module), slot.key, False
        # Writing values makes no tie. The module is not held, since a test may check that its model is freed.
        has_values = repair.kind == "restored" and not slot.tensor.is_inference()
        self.version = slot.tensor._version if has_values else None
        tables = _Tables()
        tables.__dict__ = vars(slot.module) if slot.kind == "attribute" else {"_buffers": slot.module._buffers}
        self.slot = slot._replace(module=tables) if has_values else None

    def is_set_by_program(self) -> bool:
        if self.is_assigned or self.slot is None:
            return self.is_assigned
        kept, now = self.slot.tensor, self.slot.now().tensor
        if now is kept or kept._version != self.version:
            return bool(kept._version != self.version)
        is_cast = (now.dtype, now.device) != (kept.dtype, kept.device)
        return not is_cast or (not now.is_inference() and now._version > 0)


class Repairs:
    """Hears of every repair until it is closed, whatever logging is set to."""

    def __init__(self) -> None:
        self._heard: list[Finding] = []
        self._kept: list[_Kept] = []
        self._hooks = contextlib.ExitStack()
        report.repair_listeners.append(self._hear)
        report.to_empty_listeners.append(self._watch)

    def close(self) -> None:
        report.repair_listeners.remove(self._hear)
        report.to_empty_listeners.remove(self._watch)
        self._hooks.close()

    def take(self) -> list[Finding]:
        """The repairs since the last call, without those that the program's own initialisation made needless."""
        heard, kept, self._heard, self._kept = self._heard, self._kept, [], []
        self._hooks.close()
        needless = Counter(each.repair for each in kept if each.is_set_by_program())
        needed = []
        for repair in heard:
            needless[unplaced := repair._replace(where="")] -= 1
            if needless[unplaced] < 0:
                needed.append(repair)
        return needed

    def _hear(self, repairs: Sequence[Finding]) -> None:
        self._heard += repairs

    def _watch(self, model: Any, repairs: Sequence[Finding]) -> None:
        from torch.nn.modules import module

        from loadguard.core.model.slots import slots

        if not repairs:
            return
        if not self._kept:
            self._hooks.enter_context(module.register_module_parameter_registration_hook(self._note_assignment))
            self._hooks.enter_context(module.register_module_buffer_registration_hook(self._note_assignment))
        held = {slot.name: slot for slot in slots(model)}
        self._kept += [_Kept(each._replace(where=""), held[each.name]) for each in repairs if each.name in held]

    def _note_assignment(self, module: Any, key: str, tensor: Any) -> None:
        for kept in self._kept:
            kept.is_assigned |= kept.key == key and kept.module() is module
