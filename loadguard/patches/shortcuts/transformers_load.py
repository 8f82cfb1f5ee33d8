"""Steps of transformers' loader done faster, with the same outcome."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from loadguard.catalogue import behaviours
from loadguard.core import per_thread
from loadguard.core.loading import loader_call
from loadguard.core.model.slots import all_modules, locate, parameter_at, slots
from loadguard.gates import holds
from loadguard.patches.arguments import Args, Function, Kwargs, named
from loadguard.patches.shortcuts.torch_load import assign_one, load_all, only_assigns
from loadguard.patches.transformers import library

_SAFETENSORS_DTYPES = {torch.float32: "F32", torch.float16: "F16", torch.bfloat16: "BF16"}


def _is_reading() -> bool:
    call = loader_call.current()
    return call is not None and call.is_reading


def flag_loaded(wrapped: Function, _: None, args: Args, kwargs: Kwargs) -> Any:
    """transformers makes a state dict of every submodule to find the loaded ones."""
    if not _is_reading():
        return wrapped(*args, **kwargs)
    model, keys = named(wrapped, args, kwargs).values()
    names = model.state_dict().keys()
    incomplete = {owner for name in names - set(keys) for owner in _owners(name)}
    # Older releases initialise some loaded modules as well. That moves the random generator, so it has to stay.
    if holds(behaviours.MISREADS_REPEATED_NAMES):
        repeats = [name for name in names if name.count(name[: name.find(".") + 1]) > 1]
        incomplete.update(owner for name in repeats for owner in _owners(name) if owner and name.count(f"{owner}.") > 1)
    if names and holds(behaviours.INITIALISES_THE_ROOT_AGAIN):
        incomplete.add("")
    named_modules = dict(model.named_modules())
    for name in named_modules.keys() - incomplete:
        vars(named_modules[name])["_is_hf_initialized"] = True
    return {name: module for name, module in named_modules.items() if name in incomplete}


def _owners(name: str) -> list[str]:
    path = name.split(".")
    return [".".join(path[:depth]) for depth in range(len(path))]


def set_tensor(wrapped: Function, _: None, args: Args, kwargs: Kwargs) -> Any:
    """transformers makes a whole `load_state_dict` call for each tensor."""
    if _is_reading() and len(args) == 3:
        module: Any
        module, key = locate(args[0], args[1])
        is_leaf = module is not None and not module._modules and "load_state_dict" not in vars(module)
        is_plain = is_leaf and type(module).load_state_dict is nn.Module.load_state_dict and only_assigns([module])
        if is_plain and assign_one(module, key, args[2]):
            return None
    return wrapped(*args, **kwargs)


def get_tensor(wrapped: Function, model: nn.Module, args: Args, kwargs: Kwargs) -> Any:
    """transformers asks for each weight twice, and torch checks every step of its path three times."""
    weight = parameter_at(model, args[0]) if args and _is_reading() else None
    return weight if type(weight) is nn.Parameter else wrapped(*args, **kwargs)


def set_tensors(wrapped: Function, _: None, args: Args, kwargs: Kwargs) -> Any:
    """transformers goes through all keys twice for each submodule."""
    call = named(wrapped, args, kwargs)
    model, state, assign = call["model_to_load"], call["state_dict"], call.get("assign_to_params_buffers", False)
    is_renamed = any("gamma" in key or "beta" in key for key in state)
    is_plain = not (call["start_prefix"] or is_renamed or library.modeling_utils().is_deepspeed_zero3_enabled())
    held = [slot for slot in slots(model, attributes=False) if slot.name in state] if is_plain and _is_reading() else []
    is_loaded = held and load_all(nn.Module._load_from_state_dict, all_modules(model), held, state, assign=assign)
    return [] if is_loaded else wrapped(*args, **kwargs)


def without_threads(call: Kwargs) -> contextlib.AbstractContextManager[None]:
    """Handing each tensor to a worker thread costs more than mapping it."""
    # With no pool the loader takes the path that HF_DEACTIVATE_ASYNC_LOAD selects.
    no_pool = {(sys.modules["transformers.core_model_loading"], "ThreadPoolExecutor"): lambda **_: None}
    return per_thread.replaced_in_this_thread(
        no_pool if _is_only_mapped(call["state_dict"], call["load_config"]) else {}
    )


def _is_only_mapped(state: Mapping[str, Any], config: Any) -> bool:
    """Whether every tensor stays on the CPU in the dtype of its safetensors file, so that none is read or copied."""
    on_cpu = all(str(place) == "cpu" for place in (config.device_map or {}).values())
    if not on_cpu or config.hf_quantizer or config.device_mesh or sys.platform == "win32":
        return False
    stored = {value.get_dtype() if hasattr(value, "get_dtype") else "F?" for value in state.values()}
    return {name for name in stored if "F" in name} <= {_SAFETENSORS_DTYPES.get(config.dtype)}
