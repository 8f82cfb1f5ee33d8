"""Leave no tensor on meta, uninitialised or untied after a diffusers `from_pretrained` or `from_single_file`."""

from __future__ import annotations

import contextlib
import os
import sys
from types import ModuleType
from typing import Any

from torch import Tensor, nn

from loadguard.core import load, swaps
from loadguard.core.assign import assign_one
from loadguard.core.holes import hole_findings
from loadguard.core.slots import SAVED, locate
from loadguard.core.subject import Subject
from loadguard.core.tensors import CPU
from loadguard.patches._calls import Args, Function, Kwargs, loading_pretrained, named, source_of
from loadguard.patches._reading import fit_keys, read_file
from loadguard.report import load_error_like

__all__ = ["read_file"]

_PLAIN_OPTIONS = frozenset({"dtype", "non_blocking", "clear_cache"})


def from_pretrained(wrapped: Function, cls: type, args: Args, kwargs: Kwargs) -> Any:
    with loading_pretrained(cls, args, kwargs) as running:
        running.reads_for_subject = True
        running.checks.append(_require_match)
        try:
            return wrapped(*args, **kwargs)
        except ValueError as error:
            if not running.subjects or "following keys are missing" not in str(error):  # as up to 0.32
                raise
            subject = running.subjects[0]
            read = set(subject.routes.values())
            lacking = [slot for slot in subject.before if slot.kind in SAVED and slot.name not in read]
            if not lacking:
                raise
            raise load_error_like(error, hole_findings(lacking, subject.where)) from error


def _require_match(subject: Subject) -> None:
    keys = [key for keys in subject.load.read.values() for key in keys]
    subject.require_match(keys)


def from_single_file(wrapped: Function, cls: type, args: Args, kwargs: Kwargs) -> Any:
    outer = load.current()
    source = source_of(args, kwargs)
    with load.loading(outer.source if outer and isinstance(source, dict) else source):
        return wrapped(*args, **kwargs)


def single_file_component(wrapped: Function, _: None, args: Args, kwargs: Kwargs) -> Any:
    outer = load.current()
    name = named(wrapped, args, kwargs).get("name")
    source = outer.source if outer and isinstance(outer.source, (str, os.PathLike)) else "a single file"
    with load.loading(f"{source} ({name})" if name else source):
        return wrapped(*args, **kwargs)


def from_config(wrapped: Function, cls: type, args: Args, kwargs: Kwargs) -> Any:
    running = load.current()
    if running is None or not issubclass(cls, nn.Module) or running.is_in_constructor():
        return wrapped(*args, **kwargs)
    model = wrapped(*args, **kwargs)
    if isinstance(model, nn.Module) and running.subject_of(model) is None:
        subject = Subject(running, model)
        subject.build = lambda: wrapped(*args, **kwargs)
        subject.takes_new_weights = bool(running.options.get("ignore_mismatched_sizes"))
    return model


def load_into_meta(wrapped: Function, _: None, args: Args, kwargs: Kwargs) -> Any:
    """Every single-file loader ends here, with keys that it has converted."""
    running = load.current()
    if running is None:
        return wrapped(*args, **kwargs)
    call = named(wrapped, args, kwargs)
    if not running.reads_for_subject:
        subject = running.subject_of(call["model"]) or Subject(running, call["model"])
        call["state_dict"] = fit_keys(subject, dict(call["state_dict"]))
    with _setting_directly(sys.modules[wrapped.__module__]):
        return wrapped(**call)


def _setting_directly(loader: ModuleType) -> contextlib.AbstractContextManager[None]:
    """accelerate takes long to set a weight that needs no cast and no move. Saving that pays for our checks."""
    place = loader, "set_module_tensor_to_device"
    if not hasattr(*place):
        return contextlib.nullcontext()
    stock = swaps.current(place)

    def set_tensor(model: nn.Module, name: str, device: Any, value: Any = None, **options: Any) -> None:
        module, key = locate(model, name)
        old = None if module is None else module._parameters.get(key)
        if module is not None and old is not None and device in ("cpu", CPU) and type(value) is Tensor:
            is_ready = value.is_cpu and value.dtype == (options.get("dtype") or old.dtype)
            if is_ready and not vars(old) and options.keys() <= _PLAIN_OPTIONS and assign_one(module, key, value):
                return
        stock(model, name, device, value=value, **options)

    return swaps.swapped({place: set_tensor})
