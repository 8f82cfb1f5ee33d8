"""transformers 4 initialises what the checkpoint lacks, and then reads it."""

from __future__ import annotations

import contextlib
import copy
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from loadguard.core import canary, load
from loadguard.core.record import Recorder
from loadguard.core.shield import shielded
from loadguard.core.slots import SAVED, Slot, slots
from loadguard.core.stack import frames
from loadguard.core.tensors import plain_torch
from loadguard.core.window import Window
from loadguard.patches import _transformers
from loadguard.patches._calls import Args, Function, Kwargs, named
from loadguard.patches.pretrained_tensors.subject import Pretrained
from loadguard.patches.pretrained_tensors.ties_4 import settle_ties


def load_4(wrapped: Function, _: type, args: Args, kwargs: Kwargs) -> Any:
    running = load.current()
    if running is None or running.subjects:
        return wrapped(*args, **kwargs)
    call = named(wrapped, args, kwargs)
    model = call["model"]
    if "loaded_keys" in call:  # before 4.50 the weights are tied only further in
        model.tie_weights()
    subject = Pretrained(running, model, call.get("device_map"))
    subject.build_dtype = call.get("dtype") or subject.build_dtype
    subject.build = _builder(model)
    routes = subject.routes
    subject.fetch = lambda names: _fetch(routes, call, names)
    result = subject.read(wrapped, args, kwargs)
    loaded = set(subject.routes.values())
    with plain_torch():
        for name, tensor in subject.saved_now() if loaded and subject.build_dtype != torch.float32 else ():
            if name not in loaded and tensor.dtype == torch.float32:  # cast as one of `_keep_in_fp32_modules`
                canary.mark_if_spread(tensor)
        if not subject.has_marked_missing and loaded:  # _fast_init=False initialises nothing
            _mark_missing(subject, [slot for slot in subject.before if slot.name not in loaded])
    settle_ties(subject, loaded)
    return result


def _builder(model: Any) -> Any:
    """Repeat the constructor call. Its arguments are only to be had from the frame that made it."""
    frame = next((frame for frame in frames() if {"model_args", "model_kwargs"} <= set(frame.f_code.co_varnames)), None)
    if frame is None:
        return None
    args, kwargs = frame.f_locals["model_args"], frame.f_locals["model_kwargs"]
    return lambda: type(model)(copy.deepcopy(model.config), *args, **kwargs)


def _fetch(routes: dict[str, str], call: Kwargs, names: Iterable[str]) -> dict[str, Tensor]:
    wanted = set(names)
    keys = {key: name for key, name in routes.items() if name in wanted}
    values: dict[str, Tensor] = {}
    for source in [call["state_dict"]] if call["state_dict"] is not None else _transformers.files_of(call):
        if len(values) < len(keys):
            state = source if isinstance(source, dict) else _transformers.read_file(source, call)
            values.update({name: state[key] for key, name in keys.items() if key in state and not state[key].is_meta})
    return values


def _mark_missing(subject: Pretrained, candidates: list[Slot]) -> None:
    """Mark the memory that transformers has given to tensors that the checkpoint lacks."""
    subject.has_marked_missing = True
    names = {slot.name for slot in candidates}
    for name, tensor in () if subject.may_stay_empty else subject.saved_now():
        if not tensor.is_meta and name in names and type(tensor) in (Tensor, nn.Parameter):
            canary.plant(tensor)


def initialize_4(wrapped: Function, model: Any, args: Args, kwargs: Kwargs) -> Any:
    running = load.current()
    if running is None or not running.is_reading:
        return wrapped(*args, **kwargs)
    subject, module = running.subjects[0], args[0]
    if isinstance(subject, Pretrained) and not subject.has_marked_missing:
        _mark_missing(subject, subject.before)
    if not vars(module).get("_is_hf_initialized"):
        # It may compute under the default dtype. The recorder spares it the slow fills of weights that are on meta.
        with Window(), Recorder() if subject.was_built_on_meta else contextlib.nullcontext():
            return wrapped(*args, **kwargs)
    if module._non_persistent_buffers_set and _transformers.is_custom(model):
        # The module is passed over because its weights are loaded, but an eager build also initialises its buffers.
        saved = [slot for slot in slots(module) if slot.kind in SAVED]
        with Window(), torch.random.fork_rng(devices=[]), shielded(saved):
            model._init_weights(module)
    return wrapped(*args, **kwargs)
