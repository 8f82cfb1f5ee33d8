"""The interface that caches had in transformers 4: tuples in and out, and a list each of keys and of values."""

from __future__ import annotations

import functools
import sys
from collections.abc import Iterator, MutableSequence
from types import FrameType
from typing import Any

import torch
from torch import Tensor
from transformers import cache_utils
from transformers.cache_utils import Cache, DynamicCache, EncoderDecoderCache

from loadguard.catalogue.legacy import HAS_LAYERED_CACHES, REMOVED_FROM_CACHES
from loadguard.gates import holds
from loadguard.patches.legacy import attributes, callers
from loadguard.patches.legacy.custom_code import CustomCode


class _PerLayer(MutableSequence[Any]):
    """The keys or the values of a cache's layers, as the list that they once were."""

    def __init__(self, part: str, cache: Any) -> None:
        self.part, self.layers = part, cache.layers

    def _held(self) -> list[Any]:
        held = [getattr(layer, self.part) for layer in self.layers]
        while held and held[-1] is None:
            held.pop()
        return held

    def __len__(self) -> int:
        return len(self._held())

    def __getitem__(self, index: Any) -> Any:
        return self._held()[index]

    def __setitem__(self, index: Any, states: Any) -> None:
        layer = self.layers[index if index >= 0 else index + len(self)]
        vars(layer).update({self.part: states, "is_initialized": True, "dtype": states.dtype, "device": states.device})

    def __delitem__(self, index: Any) -> None:
        held = self._held()
        del held[index]
        self.assign(held)

    def insert(self, index: int, states: Any) -> None:
        held = self._held()
        held.insert(index, states)
        self.assign(held)

    def assign(self, tensors: list[Tensor]) -> None:
        self.layers += [cache_utils.DynamicLayer() for _ in range(len(self.layers), len(tensors))]
        for index, layer in enumerate(self.layers):
            if index < len(tensors):
                self[index] = tensors[index]
            else:
                vars(layer).update({self.part: None, "is_initialized": False})


def _per_layer(name: str, part: str) -> property:
    def read(cache: Any) -> Any:
        return vars(cache)[name] if name in vars(cache) else _PerLayer(part, cache)

    def write(cache: Any, tensors: Any) -> None:
        if type(cache) is DynamicCache and callers.reader(sys._getframe(2)) in attributes.OUTDATED:
            _PerLayer(part, cache).assign(list(tensors))
        else:
            vars(cache)[name] = tensors

    return property(read, write)


def _wants_lists(name: str, frame: FrameType | None, cache: Any) -> bool:
    return name in vars(cache) or attributes.would_fail(frame, cache)


def _is_outdated(frame: FrameType | None, _: Any) -> bool:
    return frame is not None and frame in attributes.OUTDATED


def _layer(cache: Any, index: Any) -> tuple[Any, ...]:
    if isinstance(index, slice):
        return _as_tuples(cache)[index]
    if isinstance(cache, EncoderDecoderCache):
        return _layer(cache.self_attention_cache, index) + _layer(cache.cross_attention_cache, index)
    if isinstance(cache, ListCache):
        return cache.key_cache[index], cache.value_cache[index]
    return cache.layers[index].keys, cache.layers[index].values


def _as_tuples(cache: Any) -> tuple[tuple[Any, ...], ...]:
    if isinstance(cache, EncoderDecoderCache) and not len(cache.cross_attention_cache):
        cache = cache.self_attention_cache
    return tuple(_layer(cache, index) for index in range(len(cache)))


def _iterate(cache: Any) -> Iterator[tuple[Any, ...]]:
    return iter(_as_tuples(cache))


def from_legacy_cache(cls: Any, past_key_values: Any = None, num_hidden_layers: Any = None) -> Any:
    layers = list(past_key_values or ())
    if issubclass(cls, EncoderDecoderCache):
        cross = [layer[2:] for layer in layers if len(layer) > 2]
        return cls(from_legacy_cache(DynamicCache, layers), from_legacy_cache(DynamicCache, cross))
    cache = cls()
    for index, (keys, values, *_) in enumerate(layers):
        cache.update(keys, values, index)
    return cache


def _capacity(cache: Any) -> int | None:
    """None for a cache that grows. Later releases say -1, which old code takes for a length."""
    cache = getattr(cache, "self_attention_cache", cache)
    if isinstance(cache, DynamicCache):
        return None
    lengths = [getattr(layer, "max_cache_len", 0) for layer in getattr(cache, "layers", ())]
    return max(lengths, default=0) or getattr(cache, "max_cache_len", None)


def _usable_length(cache: Any, new_seq_length: int, layer_idx: int = 0) -> int:
    length, capacity = cache.get_seq_length(layer_idx), _capacity(cache)
    return length if capacity is None else min(length, capacity - new_seq_length)


def _seen_tokens(cache: Any) -> int:
    return vars(cache).get("_seen_tokens") or cache.get_seq_length()


def _crop(cache: Any, max_length: int) -> None:
    if (surplus := cache.get_seq_length() - max_length if max_length >= 0 else -max_length) > 0:
        Cache.crop(cache, -surplus)


class LayerlessCache(Cache):
    """The base of a custom cache that keeps its states itself, from when `Cache` took no arguments."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **(kwargs if args or kwargs else {"layers": []}))


class ListCache(DynamicCache):
    """The base of a custom cache that works on `key_cache` and `value_cache` itself."""

    is_compileable = False
    key_cache: Any = functools.cached_property(lambda _: [])
    value_cache: Any = functools.cached_property(lambda _: [])
    _seen_tokens = 0

    def __len__(self) -> int:
        return len(self.key_cache)

    __iter__ = _iterate
    __getitem__ = _layer

    @property
    def is_sliding(self) -> list[bool]:
        return [False] * len(self)

    def update(self, key_states: Tensor, value_states: Tensor, layer_idx: int, cache_kwargs: Any = None) -> Any:
        self._seen_tokens += key_states.shape[-2] if layer_idx == 0 else 0
        for held, states in ((self.key_cache, key_states), (self.value_cache, value_states)):
            held += [torch.tensor([]) for _ in range(len(held), layer_idx + 1)]
            held[layer_idx] = torch.cat([held[layer_idx], states], dim=-2) if len(held[layer_idx]) else states
        return self[layer_idx]

    def get_seq_length(self, layer_idx: int = 0) -> int:
        is_filled = layer_idx < len(self.key_cache) and len(self.key_cache[layer_idx])
        return self.key_cache[layer_idx].shape[-2] if is_filled else 0

    def reorder_cache(self, beam_idx: Tensor) -> None:
        for held in (self.key_cache, self.value_cache):
            held[:] = [states[beam_idx.to(states.device)] if len(states) else states for states in held]


def serve(code: CustomCode, generates_as_before: bool) -> None:
    takes_a_cache = not code.words.isdisjoint(("past_key_value", "past_key_values"))
    if code.reads.isdisjoint(REMOVED_FROM_CACHES) and not (takes_a_cache and (code.is_outdated or generates_as_before)):
        return
    for name, old in {
        "__getitem__": _layer,
        "from_legacy_cache": classmethod(from_legacy_cache),
        "to_legacy_cache": _as_tuples,
        "get_usable_length": _usable_length,
        "get_max_length": _capacity,
        "get_max_cache_shape": _capacity,
        "seen_tokens": property(_seen_tokens),
        "_seen_tokens": property(_seen_tokens),
    }.items():
        attributes.restore(Cache, name, old)
    if not holds(HAS_LAYERED_CACHES):
        return
    for name, part in (("key_cache", "keys"), ("value_cache", "values")):
        attributes.restore(DynamicCache, name, _per_layer(name, part), functools.partial(_wants_lists, name))
    if not code.is_outdated:
        return
    changed = {"__iter__": _iterate, "get_max_length": _capacity, "get_max_cache_shape": _capacity}
    for owner in (DynamicCache, EncoderDecoderCache):
        for name, old in changed.items():
            if attributes.stock_attribute(owner, name) is not attributes.ABSENT:
                attributes.replace(owner, name, old, _is_outdated)
    if "crop" in code.reads:
        attributes.replace(DynamicCache, "crop", _crop, _is_outdated)
    for cls in code.classes:
        if Cache in cls.__bases__:
            attributes.insert_base(cls, LayerlessCache)
        elif DynamicCache in cls.__bases__ and "key_cache" in CustomCode(cls).reads:
            attributes.insert_base(cls, ListCache)
