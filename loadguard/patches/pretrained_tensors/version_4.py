"""transformers 4 initialises what the checkpoint lacks, and then reads it."""

from __future__ import annotations

import copy
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from loadguard.core import canary, load
from loadguard.core.assign import assign_one, load_all, locate, only_assigns
from loadguard.core.shield import shielded
from loadguard.core.slots import SAVED, Slot, slots
from loadguard.core.stack import frames
from loadguard.core.tensors import plain_torch
from loadguard.core.window import Window
from loadguard.patches import _transformers
from loadguard.patches._calls import Args, Function, Kwargs, named
from loadguard.patches.pretrained_tensors.subject import Pretrained
from loadguard.report import Finding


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
    subject.fetch = lambda names: _fetch(running, call, names)
    result = subject.read(wrapped, args, kwargs)
    with plain_torch():
        if not subject.has_marked_missing and running.routes is not None:  # _fast_init=False initialises nothing
            loaded = set(running.routes.values())
            _mark_missing(subject, [slot for slot in subject.before if slot.name not in loaded])
        subject.retie()  # before tie_weights() copies a meta embedding over a loaded head
    if running.routes is not None and _transformers.version_is("<4.56"):
        _tie_inner_heads(subject, set(running.routes.values()))
    return result


def _tie_inner_heads(subject: Pretrained, loaded: set[str]) -> None:
    """Before 4.56 a load ties only the outermost model, so an inner head that was saved as a tie comes back random."""
    saved = dict(subject.saved_now())
    filled = {id(tensor) for name, tensor in saved.items() if name in loaded}
    missing = [name for name, tensor in saved.items() if id(tensor) not in filled]
    if not missing:
        return
    tables = {saved[name].shape for name in loaded & saved.keys() if isinstance(subject.names[name][0], nn.Embedding)}
    inner = tuple(prefix for prefix, _ in _transformers.submodels(subject.model) if prefix)
    heads = [name for name in missing if name.startswith(inner) and saved[name].shape in tables]
    twin = {slot.name: slot.tensor for slot in subject.twin()} if heads else {}
    sources = {id(twin[name]): name for name in loaded & twin.keys()}
    repairs = []
    for name in heads:
        if source := sources.get(id(twin.get(name))):
            module, key = subject.names[name]
            module._parameters[key] = saved[source]
            repairs.append(Finding("tied", name, "shares its data again"))
    load.note_repairs(subject.model, repairs)


def flag_loaded_4(wrapped: Function, _: None, args: Args, kwargs: Kwargs) -> Any:
    """transformers makes a state dict of every submodule to find the loaded ones. Saving that pays for our checks."""
    model, keys = named(wrapped, args, kwargs).values()
    names = model.state_dict().keys()
    incomplete = {owner for name in names - set(keys) for owner in _owners(name)}
    # Older releases initialise some loaded modules as well. That moves the random generator, so it has to stay.
    if _transformers.version_is("<4.49"):
        repeats = [name for name in names if name.count(name[: name.find(".") + 1]) > 1]
        incomplete.update(owner for name in repeats for owner in _owners(name) if owner and name.count(f"{owner}.") > 1)
    if names and _transformers.version_is("<4.46"):
        incomplete.add("")
    named_modules = dict(model.named_modules())
    for name in named_modules.keys() - incomplete:
        vars(named_modules[name])["_is_hf_initialized"] = True
    return {name: module for name, module in named_modules.items() if name in incomplete}


def _owners(name: str) -> list[str]:
    path = name.split(".")
    return [".".join(path[:depth]) for depth in range(len(path))]


def set_tensor_4(wrapped: Function, _: None, args: Args, kwargs: Kwargs) -> Any:
    """transformers makes a whole `load_state_dict` call for each tensor. Saving that pays for our checks."""
    running = load.current()
    if running is not None and running.is_reading and len(args) == 3:
        module, key = locate(args[0], args[1])
        if module is not None and not module._modules and only_assigns([module]) and assign_one(module, key, args[2]):
            return None
    return wrapped(*args, **kwargs)


def set_tensors_4(wrapped: Function, _: None, args: Args, kwargs: Kwargs) -> Any:
    """transformers goes through all keys twice for each submodule. Saving that pays for our checks."""
    call = named(wrapped, args, kwargs)
    model, state, assign = call["model_to_load"], call["state_dict"], call.get("assign_to_params_buffers", False)
    is_renamed = any("gamma" in key or "beta" in key for key in state)
    is_plain = not (call["start_prefix"] or is_renamed or _transformers.library().is_deepspeed_zero3_enabled())
    held = [slot for slot in slots(model, attributes=False) if slot.name in state] if is_plain else []
    return [] if held and load_all(model, held, state, assign=assign) else wrapped(*args, **kwargs)


def _builder(model: Any) -> Any:
    """Repeat the constructor call. Its arguments are only to be had from the frame that made it."""
    frame = next((frame for frame in frames() if {"model_args", "model_kwargs"} <= set(frame.f_code.co_varnames)), None)
    if frame is None:
        return None
    args, kwargs = frame.f_locals["model_args"], frame.f_locals["model_kwargs"]
    return lambda: type(model)(copy.deepcopy(model.config), *args, **kwargs)


def _fetch(running: load.Load, call: Kwargs, names: Iterable[str]) -> dict[str, Tensor]:
    wanted = set(names)
    keys = {key: name for key, name in (running.routes or {}).items() if name in wanted}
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
        with Window():  # it may compute under the default dtype
            return wrapped(*args, **kwargs)
    if module._non_persistent_buffers_set and _transformers.is_custom(model):
        # The module is passed over because its weights are loaded, but an eager build also initialises its buffers.
        saved = [slot for slot in slots(module) if slot.kind in SAVED]
        with Window(), torch.random.fork_rng(devices=[]), shielded(saved):
            model._init_weights(module)
    return wrapped(*args, **kwargs)
