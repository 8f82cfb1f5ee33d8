"""Trainable parameters under a reentrant checkpoint get their gradients, also when none of its inputs needs one."""

from __future__ import annotations

from types import FunctionType
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils import checkpoint

from loadguard.core.model.closures import reach


def _apply(cls: Any, *args: Any, **kwargs: Any) -> Any:
    """The form that is not reentrant gives just the gradients of a plain call."""
    if cls is checkpoint.CheckpointFunction and not kwargs and len(args) > 1 and torch.is_grad_enabled():
        function, preserves_rng_state, *inputs = args
        if not any(isinstance(x, Tensor) and x.requires_grad for x in inputs) and _trains(function, inputs):
            options = {"preserve_rng_state": preserves_rng_state, "determinism_check": "none"}
            return checkpoint.checkpoint(function, *inputs, use_reentrant=False, **options)
    return super(checkpoint.CheckpointFunction, cls).apply(*args, **kwargs)


apply: Any = classmethod(_apply)


def _trains(function: Any, inputs: list[Any]) -> bool:
    """Whether the function leads to a trainable parameter: as a module, a method, a partial or a closure."""
    names = function.__code__.co_names if type(function) is FunctionType else ()
    named = [value for name in names if isinstance(value := function.__globals__.get(name), (nn.Module, nn.Parameter))]
    holders = [function, *named, *(x for x in inputs if isinstance(x, nn.Module))]
    found = (item for _, item in reach({id(holder): ("", holder) for holder in holders}))
    weights = (w for item in found for w in (item.parameters() if isinstance(item, nn.Module) else [item]))
    return any(isinstance(weight, nn.Parameter) and weight.requires_grad for weight in weights)
