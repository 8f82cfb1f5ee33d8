"""A `no_init_weights` that marks the memory it leaves uninitialised, and leaves other threads alone."""

from __future__ import annotations

import sys
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from loadguard.core import per_thread
from loadguard.core.loading import loader_call
from loadguard.core.model import markers
from loadguard.core.recording.recipe import forget
from loadguard.core.tensors import SMALL_BYTES, plain_torch, storage_of, unobserved
from loadguard.gates import is_on
from loadguard.patches.arguments import Args, Function, Kwargs, named


def _skip(*args: Any, **kwargs: Any) -> Any:
    tensor = args[0] if args else kwargs.get("tensor")
    if not isinstance(tensor, Tensor):
        return tensor
    with unobserved():
        if tensor.is_meta:
            forget(storage_of(tensor))  # what was recorded is no longer what the constructor computes
            return tensor
    if (call := loader_call.current()) is not None and call.repairs_tensors:
        call.skipped_init.add(type(tensor))
        with plain_torch():
            if type(tensor) is Tensor and tensor.is_floating_point() and tensor.nbytes <= SMALL_BYTES:
                tensor.data.fill_(torch.nan)  # no weight yet, so any part of it may be computed with
            markers.mark(tensor, spreads=True)
    return tensor


def _skipping(names: Iterable[str], owners: Iterable[Any] = (nn.init,)) -> dict[per_thread.Place, Any]:
    return {(owner, name): _skip for owner in owners for name in names if hasattr(owner, name)}


def transformers_4(wrapped: Function, _: None, args: Args, kwargs: Kwargs) -> Any:
    module = sys.modules["transformers.modeling_utils"]
    if not named(wrapped, args, kwargs).get("_enable", True):
        return per_thread.replaced_in_this_thread({})
    return per_thread.replaced_in_this_thread(
        {**_skipping(module.TORCH_INIT_FUNCTIONS), (module, "_init_weights"): False}
    )


def transformers_5(wrapped: Function, _: None, args: Args, kwargs: Kwargs) -> Any:
    from transformers import PreTrainedModel, initialization

    owners = [sys.modules[name] for name in initialization.TORCH_MODULES_TO_PATCH if name in sys.modules]
    skipped = _skipping(initialization.TORCH_INIT_FUNCTIONS, owners)
    return per_thread.replaced_in_this_thread({**skipped, (PreTrainedModel, "init_weights"): lambda model: None})


def diffusers(wrapped: Function, _: None, args: Args, kwargs: Kwargs) -> Any:
    if is_on("load-threads") and (call := loader_call.current()) is not None:
        call.dtype_lock.acquire()  # transformers replaces the same functions for all threads, under this lock
    return per_thread.replaced_in_this_thread(
        _skipping(sys.modules["diffusers.models.modeling_utils"].TORCH_INIT_FUNCTIONS)
    )
