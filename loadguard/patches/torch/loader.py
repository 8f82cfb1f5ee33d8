"""The one wrapper of `Module.load_state_dict`."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from loadguard.core.loading import loader_call
from loadguard.gates import is_on
from loadguard.patches.arguments import Args, Function, Kwargs
from loadguard.patches.torch import meta_load, state_dict_keys


def load_state_dict(wrapped: Function, model: nn.Module, args: Args, kwargs: Kwargs) -> Any:
    if not args and "state_dict" in kwargs:
        args, kwargs = (kwargs["state_dict"],), {key: value for key, value in kwargs.items() if key != "state_dict"}
    if torch.compiler.is_compiling() or not (args and isinstance(args[0], Mapping)):
        return wrapped(*args, **kwargs)
    if (call := loader_call.current()) is not None and call.is_reading:
        return wrapped(*args, **kwargs)
    load = functools.partial(meta_load.load, wrapped, model) if is_on("meta-load") else wrapped
    return state_dict_keys.load(load, model, args, kwargs) if is_on("state-dict-keys") else load(*args, **kwargs)
