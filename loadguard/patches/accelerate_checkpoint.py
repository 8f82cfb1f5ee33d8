"""Leave a model whole after accelerate's `load_checkpoint_in_model` and `load_checkpoint_and_dispatch`."""

from __future__ import annotations

from typing import Any

import torch
from torch import nn

from loadguard.core import load
from loadguard.core.slots import SAVED, slots
from loadguard.core.subject import Subject
from loadguard.patches._calls import Args, Function, Kwargs, named
from loadguard.patches._reading import read_file

__all__ = ["read_file"]


def load_checkpoint_in_model(wrapped: Function, _: None, args: Args, kwargs: Kwargs) -> Any:
    call = named(wrapped, args, kwargs)
    if call.get("device_map") is None and _has_nowhere_to_go(call["model"]):
        call["device_map"] = {"": "cpu"}
    with load.loading(call["checkpoint"]) as running:
        running.reads_for_subject = True
        subject = Subject(running, call["model"])
        subject.device_map = call.get("device_map")
        subject.may_stay_empty = True  # a second checkpoint or the offload folder may have the rest
        return wrapped(**call)


def _has_nowhere_to_go(model: nn.Module) -> bool:
    """With no map and no real tensor, torch asks the process group for a device, and fails if there is none."""
    has_group = torch.distributed.is_available() and torch.distributed.is_initialized()
    return not has_group and all(slot.tensor.is_meta for slot in slots(model, attributes=False) if slot.kind in SAVED)
