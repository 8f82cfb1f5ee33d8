"""Keep both saved values of a tie when `torch.distributed.checkpoint` reads straight into the model's memory."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from loadguard.core.loading import loader_call
from loadguard.core.model import markers, untie
from loadguard.core.model.ties import untied
from loadguard.core.tensors import plain_torch, storages_of, values_differ
from loadguard.patches.arguments import Args, Function, Kwargs, named


def load(wrapped: Function, _: None, args: Args, kwargs: Kwargs) -> Any:
    if not (groups := untie.remembered_ties()):
        return wrapped(*args, **kwargs)
    repeats = []
    with plain_torch():
        ties = {_memory_of(group[0].tensor): group for group in groups if not group[0].tensor.is_meta}
        seen: dict[Any, Tensor] = {}
        for holder, key in list(_tensors_in(named(wrapped, args, kwargs)["state_dict"])):
            memory, tensor = _memory_of(holder[key]), holder[key]
            if memory in seen:  # read into memory of its own, to be compared
                repeats.append((holder, key, tensor, ties[memory]))
                holder[key] = torch.empty_like(tensor)
                markers.mark(holder[key])
            elif memory and memory in ties:
                seen[memory] = tensor
    try:
        return wrapped(*args, **kwargs)
    finally:
        with plain_torch():
            for holder, key, tensor, group in repeats:
                holder[key] = _settled(
                    tensor, holder[key], [slot for slot in group if f".{key}".endswith(f".{slot.name}")]
                )


def _settled(tied: Tensor, value: Tensor, named_slots: list[Any]) -> Tensor:
    """What the state dict holds in the end. Where no slot has the key's name, `load_state_dict` parts the tie."""
    if markers.is_unfilled(value):
        return tied
    if markers.is_unfilled(tied) or not values_differ(tied, value):
        return tied.copy_(value)
    for slot in named_slots[:1]:
        value = untie.part(slot).detach().copy_(value)
        loader_call.log(slot.module, [untied(slot.name)])
    return value


def _memory_of(tensor: Tensor) -> tuple[Any, ...]:
    return tuple((id(storage), part.storage_offset(), part.shape) for part, storage in storages_of(tensor))


def _tensors_in(state: Any) -> Iterator[tuple[Any, str]]:
    for key, value in state.items() if isinstance(state, dict) else ():
        yield from [(state, key)] if isinstance(value, Tensor) else _tensors_in(value)
