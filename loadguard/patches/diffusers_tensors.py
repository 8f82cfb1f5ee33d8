"""Leave no tensor on meta, uninitialised or untied after a diffusers `from_pretrained` or `from_single_file`."""

from __future__ import annotations

import os
from typing import Any

import torch
from torch import Tensor, nn

from loadguard.core import load
from loadguard.core.assign import assign_one
from loadguard.core.holes import hole_findings
from loadguard.core.slots import SAVED, locate
from loadguard.core.subject import Subject
from loadguard.patches._calls import Args, Function, Kwargs, loading_pretrained, named, source_of
from loadguard.patches._reading import fit_keys, read_file
from loadguard.report import load_error_like

__all__ = ["read_file"]

_PLAIN_ARGUMENTS = frozenset(
    {"model", "state_dict", "device", "dtype", "keep_in_fp32_modules", "model_name_or_path", "unexpected_keys"}
)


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
    if not _is_plain(call):
        return wrapped(**call)
    # diffusers is slow to set a weight. Saving that pays for our checks.
    model, dtype = call["model"], call.get("dtype")
    rest = {name: value for name, value in call["state_dict"].items() if not _set_weight(model, name, value, dtype)}
    return wrapped(**{**call, "model": model if rest else nn.Module(), "state_dict": rest})


def _is_plain(call: Kwargs) -> bool:
    """Whether every weight goes to the CPU, in one dtype."""
    given = {name for name, value in call.items() if value is not None} - _PLAIN_ARGUMENTS
    has_one_dtype = not call.get("keep_in_fp32_modules") or call.get("dtype") in (None, torch.float32)
    return not given and has_one_dtype and str(call.get("device") or "cpu") == "cpu"


def _set_weight(model: nn.Module, name: str, value: Any, dtype: torch.dtype | None) -> bool:
    module, key = locate(model, name)
    old = None if module is None else module._parameters.get(key)
    # With no dtype, some releases cast to float32 and others to that of the parameter.
    if module is None or old is None or vars(old) or (dtype is None and old.dtype != torch.float32):
        return False
    is_ordinary = type(value) is Tensor and value.is_cpu and value.is_floating_point() and value.is_contiguous()
    return is_ordinary and assign_one(module, key, value.to(dtype or torch.float32))
