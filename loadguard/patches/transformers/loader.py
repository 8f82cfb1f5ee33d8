"""The one wrapper of each step of transformers' loader that patches share. Their parts stand here in order."""

from __future__ import annotations

import contextlib
import functools
from typing import Any

from torch import nn

from loadguard.catalogue.behaviours import IS_VERSION_5
from loadguard.core.loading import loader_call
from loadguard.core.per_thread import attribute_on
from loadguard.gates import holds, is_on, takes_shortcuts
from loadguard.patches import pretrained
from loadguard.patches.adapters.peft import check_outcome as check_adapter
from loadguard.patches.arguments import Args, Function, Kwargs, named
from loadguard.patches.shortcuts import transformers_load
from loadguard.patches.transformers import (
    init_overwrites,
    legacy_class,
    library,
    meta_init_weights,
    pretrained_keys_4,
    pretrained_keys_5,
    pretrained_tensors_4,
    pretrained_tensors_5,
    zero3,
)
from loadguard.patches.transformers.repair import PretrainedRepair
from loadguard.report import LoadError


def from_pretrained(wrapped: Function, cls: type, args: Args, kwargs: Kwargs) -> Any:
    return pretrained.from_pretrained(wrapped, cls, args, kwargs, repairs_tensors=is_on("pretrained-tensors"))


def load_model(wrapped: Function, _: Any, args: Args, kwargs: Kwargs) -> Any:
    """The model is built, and transformers is about to read the checkpoint into it."""
    call = loader_call.current()
    if call is None or call.repairs:  # an adapter comes this way too
        result = wrapped(*args, **kwargs)
        if holds(IS_VERSION_5):
            check_adapter(named(wrapped, args, kwargs), _outcome_of(result))
        return result
    call.dtype_lock.release()
    arguments = named(wrapped, args, kwargs)
    if arguments["state_dict"] is None:
        call.saved.files.update({file: call.saved.files.get(file) for file in library.files_of(arguments)})
    elif not call.saved.files:
        call.saved.given = dict(arguments["state_dict"])
    if holds(IS_VERSION_5):
        config = arguments["load_config"]
        repair = PretrainedRepair(call, arguments["model"], config.device_map, config.dtype, config.hf_quantizer)
        result = call.reading(wrapped, *args, **kwargs)
        outcome = _outcome_of(result)
        missing = set(outcome.missing_keys)
        repair.note_outcome(lambda: outcome.missing_keys, outcome.mismatched_keys)
        if call.repairs_tensors:
            pretrained_tensors_5.settle_ties(repair, outcome)
    else:
        repair = pretrained_tensors_4.begin(call, arguments)
        try:
            result = call.reading(pretrained_keys_4.load, repair, wrapped, arguments)
        except (RuntimeError, ValueError) as error:
            if not isinstance(error, LoadError):
                repair.refuse_placeholders(error)
            raise
        reported = result[1]
        repair.note_outcome(lambda: reported, result[3])
        missing = repair.names.keys() - repair.routes.values()
        if call.repairs_tensors:
            pretrained_tensors_4.after_reading(repair)
    if call.repairs_tensors and repair.is_partitioned:
        repair.before_filling(functools.partial(zero3.initialise, missing))
    return result


def _outcome_of(result: Any) -> Any:
    return result[0] if isinstance(result, tuple) else result


def load_distributed(wrapped: Function, model: Any, args: Args, kwargs: Kwargs) -> Any:
    """A distributed checkpoint has a path of its own, on which every saved tensor is read."""
    call = loader_call.current()
    if call is None or call.repairs:
        return wrapped(*args, **kwargs)
    call.dtype_lock.release()
    PretrainedRepair(call, model, named(wrapped, args, kwargs)["device_map"], reads_everything=True)
    initialize = model.initialize_weights
    with attribute_on(model, "initialize_weights", lambda *a, **k: initialize_missing(initialize, model, a, k)):
        return call.reading(wrapped, *args, **kwargs)


def read_file(wrapped: Function, _: None, args: Args, kwargs: Kwargs) -> Any:
    return pretrained.read_file(wrapped, args, kwargs)


def convert_and_load(wrapped: Function, _: None, args: Args, kwargs: Kwargs) -> Any:
    call = loader_call.current()
    if call is None or not call.is_reading:
        return wrapped(*args, **kwargs)
    arguments = named(wrapped, args, kwargs)
    with contextlib.ExitStack() as steps:
        if is_on("pretrained-keys-5"):
            steps.enter_context(pretrained_keys_5.routed(call.repairs[0], arguments))
        if call.repairs_tensors and takes_shortcuts("transformers"):
            steps.enter_context(transformers_load.without_threads(arguments))
        return wrapped(*args, **kwargs)


def initialize_missing(wrapped: Function, model: nn.Module, args: Args, kwargs: Kwargs) -> Any:
    """transformers 5 runs `_init_weights` after the load."""
    with init_overwrites.loaded_tensors_protected(model) if is_on("init-overwrites") else contextlib.nullcontext():
        result = wrapped(*args, **kwargs)
    if (repair := loader_call.repair_of(model)) is not None:
        pretrained_tensors_5.log_prefilled(repair)
    return result


def init_weights(wrapped: Function, model: Any, args: Args, kwargs: Kwargs) -> Any:
    """The last step of a constructor."""
    with contextlib.ExitStack() as steps:
        if is_on("legacy-class") and library.is_custom(model):
            steps.enter_context(legacy_class.tying_as_in_version_4(model))
        if is_on("meta-init-weights") and meta_init_weights.is_left_out():
            steps.enter_context(meta_init_weights.recorded(model))
        return wrapped(*args, **kwargs)
