"""Keep both saved values of a tie when `torch.distributed.checkpoint` reads or broadcasts straight into a model."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from loadguard.core.keys import saved_key
from loadguard.core.loading import loader_call
from loadguard.core.model import markers, untie
from loadguard.core.model.fill import deliver
from loadguard.core.model.slots import Slot
from loadguard.core.model.ties import untied
from loadguard.core.tensors import memory_of, plain_torch, values_differ
from loadguard.patches.arguments import Args, Function, Kwargs, named

Path = tuple[Any, ...]  # the keys that lead to a tensor. Old torch replaces the inner dicts by copies as it loads.


def load(wrapped: Function, _: None, args: Args, kwargs: Kwargs) -> Any:
    if not (groups := untie.remembered_ties()):
        return wrapped(*args, **kwargs)
    repeats, call = [], named(wrapped, args, kwargs)
    state = call.get("local_state_dict", call.get("state_dict"))
    with plain_torch():
        ties = {memory_of(group[0].tensor): group for group in groups if not group[0].tensor.is_meta}
        firsts: dict[Any, Path] = {}
        for path, tensor in list(_tensors(state)):
            if (memory := memory_of(tensor)) in firsts:  # read into memory of its own, to be compared
                markers.mark(own := torch.empty_like(tensor))
                repeats.append((firsts[memory], path, tensor, own, ties[memory]))
                _holder(state, path)[path[-1]] = own
            elif memory and memory in ties:
                firsts[memory] = path
    try:
        return wrapped(*args, **kwargs)
    finally:
        with plain_torch():
            for repeat in repeats:
                _settle(state, *repeat)


def _settle(state: Any, first: Path, repeat: Path, tied: Tensor, value: Tensor, group: list[Slot]) -> None:
    holder, key = _holder(state, repeat), repeat[-1]
    if holder.get(key) is not value:  # it was not read in place after all
        return
    holder[key] = tied
    if markers.is_unfilled(value):  # the checkpoint lacks this name
        return
    if markers.is_unfilled(tied) or not values_differ(tied, value):
        deliver(tied, value)
    elif len(named_so := [slot for slot in group if f".{key}".endswith(f".{saved_key(slot.name)}")]) == 1:
        holder[key] = untie.part(named_so[0]).detach().copy_(value)
        loader_call.log(named_so[0].module, [untied(key)])
    else:  # `load_state_dict` knows the names, and parts the tie when it is given these
        holder[key], _holder(state, first)[first[-1]] = value, tied.clone()


def _tensors(state: Any, path: Path = ()) -> Iterator[tuple[Path, Tensor]]:
    for key, value in state.items() if isinstance(state, dict) else ():
        yield from [((*path, key), value)] if isinstance(value, Tensor) else _tensors(value, (*path, key))


def _holder(state: Any, path: Path) -> Any:
    """Empty if the load has taken it out."""
    for key in path[:-1]:
        state = inner if isinstance(inner := state.get(key), dict) else {}
    return state
