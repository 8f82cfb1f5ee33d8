"""Let loads run in threads: each has the default dtype to itself while it builds, and leaks nothing when it fails."""

from __future__ import annotations

from typing import Any

import torch

from loadguard.core import load, swaps
from loadguard.core.turns import turn
from loadguard.core.window import Window
from loadguard.patches import _transformers
from loadguard.patches._calls import Args, Function, Kwargs


def begin_building(wrapped: Function, _: Any, args: Args, kwargs: Kwargs) -> Any:
    """From here on the loader reads or sets the default dtype. Its downloads are behind it."""
    if not torch.compiler.is_compiling() and (running := load.current()) is not None:
        running.exclude_others()
    return wrapped(*args, **kwargs)


def end_building(wrapped: Function, _: Any, args: Args, kwargs: Kwargs) -> Any:
    if (running := load.current()) is not None:
        running.admit_others()
    return wrapped(*args, **kwargs)


def alone(wrapped: Function, _: Any, args: Args, kwargs: Kwargs) -> Any:
    """For a step that computes under the default dtype, or swaps it or `torch.nn.init`, in a load or out of one."""
    with Window():
        return wrapped(*args, **kwargs)


def in_turn(wrapped: Function, _: Any, args: Args, kwargs: Kwargs) -> Any:
    with turn():
        return wrapped(*args, **kwargs)


def no_tie_weights(wrapped: Function, _: None, args: Args, kwargs: Kwargs) -> Any:
    return swaps.swapped({(_transformers.library().PreTrainedModel, "tie_weights"): lambda *args, **kwargs: None})


def safe_creation_ops(wrapped: Function, _: None, args: Args, kwargs: Kwargs) -> Any:
    linspace = swaps.current((torch, "linspace"))
    return swaps.swapped({(torch, "linspace"): lambda *args, **kwargs: linspace(*args, **{"device": "cpu", **kwargs})})
