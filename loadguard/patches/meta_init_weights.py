"""Record what `_init_weights` does to buffers. transformers 5 leaves it out of a build on meta."""

from __future__ import annotations

import weakref
from typing import Any

import torch
from torch import nn

from loadguard.core import load
from loadguard.core.log import forget
from loadguard.core.shield import shielded
from loadguard.core.slots import PARAMETER, parameter_at, slots
from loadguard.core.tensors import storage_of, under_meta, unobserved
from loadguard.patches import _transformers
from loadguard.patches._calls import Args, Function, Kwargs

# transformers' own flag must stay unset, or an init_weights() after to_empty() would do nothing.
_done: weakref.WeakSet[nn.Module] = weakref.WeakSet()


def init_weights(wrapped: Function, model: Any, args: Args, kwargs: Kwargs) -> Any:
    # from_pretrained runs `_init_weights` itself, after it has read the checkpoint.
    if load.current() is not None or not under_meta():
        return wrapped(*args, **kwargs)
    with unobserved():
        computing = {id(slot.module) for slot in slots(model) if slot.kind != PARAMETER}
    with torch.no_grad(), torch.random.fork_rng(devices=[]):
        _initialize(model, model, computing)
    result = wrapped(*args, **kwargs)
    if _lacks_ties(model):  # 5.0 leaves out the tying as well
        model.tie_weights(recompute_mapping=False)
    return result


def _lacks_ties(model: Any) -> bool:
    declared = getattr(model, "all_tied_weights_keys", None) or {}
    return any(parameter_at(model, target) is not parameter_at(model, source) for target, source in declared.items())


def _initialize(owner: Any, module: nn.Module, computing: set[int]) -> bool:
    """Initialise, children first, the `computing` modules and those around them. Returns whether this is one."""
    if module in _done or vars(module).get("_is_hf_initialized"):
        return True
    if isinstance(module, _transformers.library().PreTrainedModel):
        owner = module
        _done.add(module)
    below = [_initialize(owner, child, computing) for child in module._modules.values() if child is not None]
    if not (id(module) in computing or any(below)):
        return False
    with unobserved():
        own = slots(module, recurse=False)
        computed = [slot for slot in own if slot.kind != PARAMETER]
        real_weights = [slot for slot in own if slot.kind == PARAMETER and not slot.tensor.is_meta]
    _done.add(module)
    try:
        with shielded(real_weights) if real_weights else torch.no_grad():
            owner._init_weights(module)
    except (RuntimeError, TypeError, ValueError):
        # It cannot run on meta, and was never asked to. The build goes on, and these values are unknown.
        for slot in computed:
            if (storage := storage_of(slot.tensor)) is not None:
                forget(storage)
    return True
