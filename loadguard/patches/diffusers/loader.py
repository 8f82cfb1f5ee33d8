"""The one wrapper of each of diffusers' loaders. They leave no tensor on meta, uninitialised or untied."""

from __future__ import annotations

import contextlib
import functools
import os
from typing import Any

from torch import nn

from loadguard.core.dtype_lock import DefaultDtypeLock
from loadguard.core.loading import loader_call
from loadguard.core.loading.loader_call import LoaderCall
from loadguard.core.loading.loader_repair import LoaderRepair
from loadguard.core.loading.repair import PRETRAINED, PRETRAINED_WITH_NEW_WEIGHTS
from loadguard.core.model.unfilled import findings_for
from loadguard.gates import is_on, takes_shortcuts
from loadguard.patches import damaged_checkpoint, load_threads, pretrained
from loadguard.patches.arguments import Args, Function, Kwargs, named, source_of
from loadguard.patches.diffusers import clip_single_file, scaled_file
from loadguard.patches.shortcuts import diffusers_load
from loadguard.patches.transformers.library import levels
from loadguard.refusal import refuse


def from_pretrained(wrapped: Function, cls: type, args: Args, kwargs: Kwargs) -> Any:
    load = functools.partial(_naming_missing_weights, wrapped)
    return pretrained.from_pretrained(
        load, cls, args, kwargs, repairs_tensors=is_on("diffusers-tensors"), fits_files=True
    )


def _naming_missing_weights(wrapped: Function, /, *args: Any, **kwargs: Any) -> Any:
    try:
        return wrapped(*args, **kwargs)
    except ValueError as error:
        call = loader_call.current()
        if call and call.repairs and call.repairs_tensors and "following keys are missing" in str(error):  # up to 0.32
            repair = call.repairs[0]
            read = set(repair.routes.values())
            if lacking := [slot for name, slot in repair.names.items() if slot.tensor is not None and name not in read]:
                refuse(findings_for(lacking, repair.where), like=error)
                call.repairs.clear()
                return wrapped(*args, **{**kwargs, "low_cpu_mem_usage": False})  # they are allowed
        raise


def from_single_file(wrapped: Function, cls: type, args: Args, kwargs: Kwargs) -> Any:
    outer, source = loader_call.current(), source_of(args, kwargs)
    with contextlib.ExitStack() as steps:
        if is_on("damaged-checkpoint"):
            steps.enter_context(damaged_checkpoint.explained(loader_call.where(cls, source), source))
        if is_on("load-threads"):
            steps.enter_context(load_threads.locking_the_default_dtype())
        source = outer.source if outer and isinstance(source, dict) else source
        call = LoaderCall(source, kwargs, repairs_tensors=is_on("diffusers-tensors"))
        if is_on("partial-fit"):
            call.on_read = decoded = functools.partial(scaled_file.decoded, call, cls)
            kwargs = {key: decoded(v) if key.startswith("pretrained_model_") else v for key, v in kwargs.items()}
            args = (*map(decoded, args[:1]), *args[1:])
        return call.run(wrapped, *args, **kwargs)


def load_component(wrapped: Function, _: None, args: Args, kwargs: Kwargs) -> Any:
    """One model of a pipeline in a single file."""
    return _component_call(named(wrapped, args, kwargs).get("name")).run(wrapped, *args, **kwargs)


def load_clip(wrapped: Function, _: None, args: Args, kwargs: Kwargs) -> Any:
    create = functools.partial(clip_single_file.create_clip_model, wrapped) if is_on("clip-single-file") else wrapped
    return _component_call(None).run(create, **named(wrapped, args, kwargs))


def _component_call(name: str | None) -> LoaderCall:
    outer = loader_call.current()
    source = outer.source if outer and isinstance(outer.source, (str, os.PathLike)) else "a single file"
    return LoaderCall(f"{source} ({name})" if name else source, repairs_tensors=True)


def from_config(wrapped: Function, cls: type, args: Args, kwargs: Kwargs) -> Any:
    if not issubclass(cls, nn.Module):
        return wrapped(*args, **kwargs)
    build = functools.partial(wrapped, *args, **kwargs)
    model = DefaultDtypeLock().around(build) if is_on("load-threads") else build()
    call = loader_call.current()
    if call and isinstance(model, nn.Module) and not call.is_in_constructor() and not loader_call.repair_of(model):
        resizes = call.fits_files and call.options.get("ignore_mismatched_sizes")
        policy = PRETRAINED_WITH_NEW_WEIGHTS if resizes else PRETRAINED
        checks = (damaged_checkpoint.check_index, _check_keys) if call.fits_files else ()
        LoaderRepair(call, model, policy, checks=checks, build=build)
    return model


def _check_keys(repair: LoaderRepair) -> None:
    model = repair.model
    repair.is_quantized = "quantization_config" in model.config
    # diffusers renames the attention layers of old checkpoints itself, in the dict that it is given.
    strays = {key: key for key in repair.keys if key not in repair.routes}
    for name in ("_fix_state_dict_keys_on_load", "_convert_deprecated_attention_blocks") if strays else ():
        getattr(type(model), name, lambda *_: None)(model, strays)
    repair.routes.update((key, name) for name, key in strays.items() if name in repair.names)
    if repair.call.repairs_tensors:
        repair.require_match()
    if repair.call.options.get("ignore_mismatched_sizes"):
        entries = ((name, repair.call.saved.entry(key)) for key, name in repair.routes.items())
        repair.resized = [
            name for name, entry in entries if entry and entry.shape != repair.names[name].now().tensor.shape
        ]
        repair.refuse_placeholders()


def read_file(wrapped: Function, _: None, args: Args, kwargs: Kwargs) -> Any:
    if (call := loader_call.current()) is not None:
        call.dtype_lock.release()
    return pretrained.read_file(wrapped, args, kwargs)


def load_into_meta(wrapped: Function, _: None, args: Args, kwargs: Kwargs) -> Any:
    """Every single-file loader ends here, with keys that it has converted."""
    call = loader_call.current()
    if call is None:
        return wrapped(*args, **kwargs)
    arguments = named(wrapped, args, kwargs)
    model = arguments["model"]
    if not call.fits_files:
        repair = loader_call.repair_of(model) or LoaderRepair(call, model, PRETRAINED)
        repair.is_quantized = arguments.get("hf_quantizer") is not None
        call.saved.note(arguments["state_dict"])
        arguments["state_dict"] = repair.fit_keys(dict(arguments["state_dict"]), lambda: levels(model))
    return wrapped(**(diffusers_load.set_weights(arguments) if takes_shortcuts("diffusers") else arguments))
