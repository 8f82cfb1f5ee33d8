"""Record what `_init_weights` does. transformers 5 leaves it out of a build on meta."""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from loadguard.core.loading import loader_call
from loadguard.core.model import postponed
from loadguard.core.model.protect import protected_from_writes
from loadguard.core.model.slots import PARAMETER, Slot, all_modules, parameter_at, slots
from loadguard.core.model.unfilled import recipe_in
from loadguard.core.notes import note_of, writable_note
from loadguard.core.recording import meta_aware
from loadguard.core.recording.generators import global_generator_untouched
from loadguard.core.recording.recipe import forget, last_step, new_id, record, stand_in
from loadguard.core.tensors import META, SMALL_BYTES, like, plain_torch, storage_of, under_meta, unobserved
from loadguard.patches.transformers import library
from loadguard.wrapping import parameter_names

# transformers' own flag must stay unset, or an init_weights() after to_empty() would do nothing.
_FLAG = "_is_hf_initialized"
_done: weakref.WeakSet[nn.Module] = weakref.WeakSet()
_CANNOT_RUN = (RuntimeError, TypeError, ValueError, AttributeError, LookupError, AssertionError, ImportError)


def is_left_out() -> bool:
    """`from_pretrained` runs `_init_weights` itself, after it has read the checkpoint."""
    return loader_call.current() is None and under_meta()


@contextlib.contextmanager
def recorded(model: Any) -> Iterator[None]:
    """For the model's `init_weights`."""
    # Later versions pass over the modules of custom code that have no tensor of their own.
    options = parameter_names(library.modeling_utils().PreTrainedModel._initialize_weights)[2:]
    with unobserved():
        tensors = (tensor for module in all_modules(model) for tensor in module._parameters.values())
        has_real_weights = any(tensor is not None and not tensor.is_meta for tensor in tensors)
    with (
        torch.no_grad(),
        global_generator_untouched(),
        _sparing_real_weights(model) if has_real_weights else contextlib.nullcontext(),
    ):
        flagged: list[nn.Module] = []
        try:
            _initialize(model, model, [getattr(model, name)() for name in options if hasattr(model, name)], flagged)
        finally:
            for module in flagged:
                vars(module).pop(_FLAG, None)
    yield
    if _lacks_ties(model):  # 5.0 leaves out the tying as well
        model.tie_weights(recompute_mapping=False)


@contextlib.contextmanager
def _sparing_real_weights(model: nn.Module) -> Iterator[None]:
    """They keep their values, except those that are real by accident. For these, `_init_weights` is postponed."""
    with plain_torch():
        real = [slot for slot in slots(model, attributes=False) if slot.kind == PARAMETER and not slot.tensor.is_meta]
        strays = list(filter(_is_real_by_accident, real))
        on_meta = {id(slot.tensor): _on_meta(slot.tensor) for slot in strays}
        steps = {key: last_step(note_of(tensor)) for key, tensor in on_meta.items()}
    for slot in strays:
        slot.put(on_meta[id(slot.tensor)])
    try:
        with protected_from_writes([slot for slot in real if id(slot.tensor) not in on_meta]):
            yield
    finally:
        with plain_torch():
            for slot in strays:
                recipe = recipe_in(slot.now().tensor)
                slot.put(slot.tensor)
                if recipe and recipe.step is not steps[id(slot.tensor)] and recipe.shape == slot.tensor.shape:
                    postponed.leave_to(recipe, slot.tensor)


def _is_real_by_accident(slot: Slot) -> bool:
    """`torch.Tensor(size)` ignores the meta context."""
    if type(slot.tensor) is not nn.Parameter or vars(slot.module).get(_FLAG) or not postponed.is_whole(slot.tensor):
        return False
    constructors: Iterator[Any] = (vars(cls).get("__init__") for cls in type(slot.module).__mro__[:-2])
    return any(meta_aware.calls_tensor_class(each.__code__) for each in constructors if hasattr(each, "__code__"))


def _on_meta(weight: Tensor) -> Tensor:
    recipe = recipe_in(weight)
    if recipe is None and weight.nbytes <= SMALL_BYTES:
        return like(weight, stand_in(weight.clone()))  # it may be a `torch.Tensor([0.5])`
    blank = torch.empty_like(weight, device=META)
    record(storage_of(blank), *((new_id(), None) if recipe is None else (recipe.token, recipe.step)))
    return like(weight, blank)


def _lacks_ties(model: Any) -> bool:
    declared = getattr(model, "all_tied_weights_keys", None) or {}
    return any(parameter_at(model, target) is not parameter_at(model, source) for target, source in declared.items())


def _initialize(owner: Any, module: nn.Module, options: list[bool], flagged: list[nn.Module]) -> None:
    """Children first, and each by the nearest model around it, as transformers does."""
    if hasattr(type(module), "_initialize_weights") and isinstance(module, library.modeling_utils().PreTrainedModel):
        owner = module
    for child in module._modules.values():
        if child is not None:
            _initialize(owner, child, options, flagged)
    if vars(module).get(_FLAG):
        return
    flagged.append(module)
    if module not in _done:
        _done.add(module)
        _initialize_one(owner, module, options)
    vars(module)[_FLAG] = True  # a module around it may ask


def _initialize_one(owner: Any, module: nn.Module, options: list[bool]) -> None:
    try:
        if any(options):
            owner._initialize_weights(module, *options)
        else:
            owner._init_weights(module)
    except _CANNOT_RUN as error:
        # It cannot run on meta, and was never asked to. The build goes on, and these values are unknown.
        with unobserved():
            for slot in slots(module):
                if slot.kind == PARAMETER:
                    doubt = f"its _init_weights fails on the meta device ({type(error).__name__}: {error})"
                    writable_note(storage_of(slot.tensor)).doubt = doubt if slot.tensor.is_meta else ""
                elif slot.module is module:
                    forget(storage_of(slot.tensor))
