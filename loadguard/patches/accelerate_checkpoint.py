"""Leave a model whole after accelerate's `load_checkpoint_in_model` and `load_checkpoint_and_dispatch`."""

from __future__ import annotations

from typing import Any

from loadguard.core import load
from loadguard.core.subject import Subject
from loadguard.patches._calls import Args, Function, Kwargs, named
from loadguard.patches._reading import read_file

__all__ = ["read_file"]


def load_checkpoint_in_model(wrapped: Function, _: None, args: Args, kwargs: Kwargs) -> Any:
    call = named(wrapped, args, kwargs)
    with load.loading(call["checkpoint"]) as running:
        running.reads_for_subject = True
        subject = Subject(running, call["model"])
        subject.device_map = call.get("device_map")
        subject.may_stay_empty = True  # a second checkpoint or the offload folder may have the rest
        return wrapped(*args, **kwargs)
