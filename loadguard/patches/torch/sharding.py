"""Keep the recipe of an unfilled tensor when `fully_shard` or `distribute_tensor` cuts it into shards."""

from __future__ import annotations

from typing import Any

from torch import Tensor, nn

from loadguard.core.loading import loader_call
from loadguard.core.loading.forward_check import watch_registered
from loadguard.core.model import markers, shards
from loadguard.core.model.unfilled import recipe_in
from loadguard.core.notes import note_of, writable_note
from loadguard.core.tensors import plain_torch, storage_of, unobserved
from loadguard.patches.arguments import Args, Function, Kwargs


def distribute_tensor(wrapped: Function, _: None, args: Args, kwargs: Kwargs) -> Any:
    """A real tensor gets the values of another rank, which may have loaded it."""
    shard = wrapped(*args, **kwargs)
    whole = args[0] if args else kwargs["tensor"]
    with unobserved():
        if whole.is_meta and shard is not whole and shards.is_shard(shard) and _has_recipe(whole):
            local = shards.local_of(shard)
            if storage_of(local) is not storage_of(whole) or local.shape != whole.shape:
                _note_origin(shard, whole)
    return shard


def shard_parameter(wrapped: Function, held: Any, args: Args, kwargs: Kwargs) -> Any:
    result = wrapped(*args, **kwargs)
    whole, shard = args[0] if args else kwargs["param"], held.sharded_param
    with unobserved():
        if whole.is_meta and _has_recipe(whole):
            _note_origin(shard, whole)
            watch_registered(held._module_info.module, held._module_info.param_name, shard)
        elif markers.is_unfilled(whole):
            with plain_torch():
                markers.carry_over(whole, shard)
    return result


def _has_recipe(whole: Tensor) -> bool:
    """A library's loader leaves out the initialisation of weights."""
    return loader_call.current() is None or not isinstance(whole, nn.Parameter)


def _note_origin(shard: Tensor, whole: Tensor) -> None:
    shards.note_whole(shard, recipe_in(whole))
    writable_note(storage_of(shards.local_of(shard))).doubt = note_of(shards.local_of(whole)).doubt
