"""Let loads run in threads: each has the default dtype to itself while it builds, and leaks nothing when it fails."""

from __future__ import annotations

import contextlib
import sys
from typing import Any

import torch

from loadguard.core import per_thread
from loadguard.core.dtype_lock import DefaultDtypeLock
from loadguard.core.loading import loader_call
from loadguard.patches.arguments import Args, Function, Kwargs

_SET_DEFAULT_DTYPE = torch, "set_default_dtype"


def locking_the_default_dtype() -> contextlib.AbstractContextManager[None]:
    original = per_thread.current(_SET_DEFAULT_DTYPE)
    return per_thread.replaced_in_this_thread(
        {_SET_DEFAULT_DTYPE: lambda *a, **k: begin_building(original, None, a, k)}
    )


def begin_building(wrapped: Function, _: Any, args: Args, kwargs: Kwargs) -> Any:
    """From here on the loader reads or sets the default dtype. Its downloads are behind it."""
    if not torch.compiler.is_compiling() and (call := loader_call.current()) is not None:
        call.dtype_lock.acquire()
    return wrapped(*args, **kwargs)


def alone(wrapped: Function, _: Any, args: Args, kwargs: Kwargs) -> Any:
    """For a step that computes under the default dtype, or replaces it or `torch.nn.init`, in a load or out of one."""
    return DefaultDtypeLock().around(wrapped, *args, **kwargs)


def no_tie_weights(wrapped: Function, _: None, args: Args, kwargs: Kwargs) -> Any:
    base = sys.modules["transformers.modeling_utils"].PreTrainedModel
    return per_thread.replaced_in_this_thread({(base, "tie_weights"): lambda *args, **kwargs: None})


def safe_creation_ops(wrapped: Function, _: None, args: Args, kwargs: Kwargs) -> Any:
    linspace = per_thread.current(place := (torch, "linspace"))
    return per_thread.replaced_in_this_thread({place: lambda *a, **k: linspace(*a, **{"device": "cpu", **k})})
