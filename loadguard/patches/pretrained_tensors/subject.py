"""The model of a running `from_pretrained`."""

from __future__ import annotations

from typing import Any

from torch import nn

from loadguard.core import load
from loadguard.core.slots import Slot
from loadguard.core.subject import Subject
from loadguard.patches import _transformers
from loadguard.patches._calls import Args, Function, Kwargs
from loadguard.report import Finding


class Pretrained(Subject):
    def __init__(self, running: load.Load, model: nn.Module, device_map: Any) -> None:
        super().__init__(running, model)
        self.device_map = device_map
        self.takes_new_weights = True
        self.may_stay_empty = _transformers.awaits_broadcast() or _transformers.library().is_deepspeed_zero3_enabled()
        self.has_marked_missing = False
        self.prefilled: list[tuple[Finding, Slot, int]] = []  # with the write count that each had then

    def read(self, wrapped: Function, args: Args, kwargs: Kwargs) -> Any:
        try:
            self.load.is_reading = True
            return wrapped(*args, **kwargs)
        finally:
            self.load.is_reading = False


def subject_of(model: nn.Module) -> Pretrained | None:
    subject = _transformers.subject_of(model)
    return subject if isinstance(subject, Pretrained) else None
