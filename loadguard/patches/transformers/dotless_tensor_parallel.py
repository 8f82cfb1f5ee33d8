"""Replicate a tensor of the model itself, whose dotless name `shard_and_distribute_module` unpacks as a string."""

from __future__ import annotations

from typing import Any

from torch import nn

from loadguard.patches.arguments import Args, Function, Kwargs, named


def shard_and_distribute_module(wrapped: Function, _: None, args: Args, kwargs: Kwargs) -> Any:
    call = named(wrapped, args, kwargs)
    model, name = call["model"], call["parameter_name"]
    if "." in name:
        return wrapped(*args, **kwargs)
    # A plan shards the weights of submodules, so it has nothing to say of this one.
    value = call["param"][...].to(dtype=call["param_casting_dtype"]).contiguous()
    if name in model._parameters:
        value = nn.Parameter(value, requires_grad=value.is_floating_point())
    setattr(model, name, value)
    return value
