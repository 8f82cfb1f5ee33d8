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
from loadguard.patches.diffusers import clip_single_file
from loadguard.patches.shortcuts import diffusers_load
from loadguard.patches.transformers.library import levels
from loadguard.report import load_error_like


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
                raise load_error_like(error, findings_for(lacking, repair.where)) from error
        raise


def from_single_file(wrapped: Function, cls: type, args: Args, kwargs: Kwargs) -> Any:
    outer, source = loader_call.current(), source_of(args, kwargs)
    with contextlib.ExitStack() as steps:
        if is_on("damaged-checkpoint"):
            steps.enter_context(damaged_checkpoint.explained(loader_call.where(cls, source), source))
        if is_on("load-threads"):
            steps.enter_context(load_threads.locking_the_default_dtype())
        source = outer.source if outer and isinstance(source, dict) else source
        return LoaderCall(source, repairs_tensors=is_on("diffusers-tensors")).run(wrapped, *args, **kwargs)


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
        policy = PRETRAINED_WITH_NEW_WEIGHTS if call.options.get("ignore_mismatched_sizes") else PRETRAINED
        checks = (damaged_checkpoint.check_index, _require_match) if call.fits_files else ()
        LoaderRepair(call, model, policy, checks=checks, build=build)
    return model


def _require_match(repair: LoaderRepair) -> None:
    if repair.call.repairs_tensors:
        repair.require_match([key for keys in repair.call.files.values() for key in keys or ()])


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
        arguments["state_dict"] = repair.fit_keys(dict(arguments["state_dict"]), lambda: levels(model))
    return wrapped(**(diffusers_load.set_weights(arguments) if takes_shortcuts("diffusers") else arguments))
