"""Record what `_init_weights` does to buffers. transformers 5 leaves it out of a build on meta."""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from loadguard.core.loading import loader_call
from loadguard.core.model.protect import protected_from_writes
from loadguard.core.model.slots import PARAMETER, parameter_at, slots
from loadguard.core.recording.generators import global_generator_untouched
from loadguard.core.recording.recipe import forget
from loadguard.core.tensors import storage_of, under_meta, unobserved
from loadguard.patches.transformers import library

# transformers' own flag must stay unset, or an init_weights() after to_empty() would do nothing.
_done: weakref.WeakSet[nn.Module] = weakref.WeakSet()


def is_left_out() -> bool:
    """`from_pretrained` runs `_init_weights` itself, after it has read the checkpoint."""
    return loader_call.current() is None and under_meta()


@contextlib.contextmanager
def recorded(model: Any) -> Iterator[None]:
    """For the model's `init_weights`."""
    with unobserved():
        computing = {id(slot.module) for slot in slots(model) if slot.kind != PARAMETER}
    with torch.no_grad(), global_generator_untouched():
        _initialize(model, model, computing)
    yield
    if _lacks_ties(model):  # 5.0 leaves out the tying as well
        model.tie_weights(recompute_mapping=False)


def _lacks_ties(model: Any) -> bool:
    declared = getattr(model, "all_tied_weights_keys", None) or {}
    return any(parameter_at(model, target) is not parameter_at(model, source) for target, source in declared.items())


def _initialize(owner: Any, module: nn.Module, computing: set[int]) -> bool:
    """Initialise, children first, the `computing` modules and those around them. Returns whether this is one."""
    if module in _done or vars(module).get("_is_hf_initialized"):
        return True
    if isinstance(module, library.modeling_utils().PreTrainedModel):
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
        with protected_from_writes(real_weights) if real_weights else torch.no_grad():
            owner._init_weights(module)
    except (RuntimeError, TypeError, ValueError):
        # It cannot run on meta, and was never asked to. The build goes on, and these values are unknown.
        for slot in computed:
            forget(storage_of(slot.tensor))
    return True
