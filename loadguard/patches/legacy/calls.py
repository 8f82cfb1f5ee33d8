"""Functions and layers that still exist, but no longer take the calls that old code makes."""

from __future__ import annotations

import dataclasses
import functools
import importlib
import inspect
import sys
from typing import Any

import torch
from torch import Tensor, nn
from transformers.utils import ModelOutput

from loadguard.catalogue.behaviours import IS_VERSION_5
from loadguard.catalogue.legacy import RENAMES_THE_CACHE
from loadguard.gates import holds
from loadguard.patches.arguments import Function
from loadguard.patches.legacy import additions, fixed_caches
from loadguard.patches.legacy.callers import is_library
from loadguard.patches.legacy.custom_code import CustomCode, is_custom, own_attribute
from loadguard.wrapping import parameter_names

_MASK_FUNCTIONS = ("create_causal_mask", "create_sliding_window_causal_mask", "create_chunked_causal_mask")
_MASK_PARAMETERS = ("config", "input_embeds", "attention_mask", "cache_position", "past_key_values", "position_ids")
_CACHE_NAMES = ("past_key_value", "past_key_values")


class _CacheForMask:
    """What the mask functions now ask of a cache, answered by one that has the old methods."""

    def __init__(self, cache: Any, positions: Tensor) -> None:
        self.cache, self.positions = cache, positions
        self.is_sliding = getattr(cache, "is_sliding", [])
        self.is_compileable = getattr(cache, "is_compileable", False)
        self.layers: list[Any] = []

    def get_seq_length(self, layer_idx: int = 0) -> int:
        return int(self.positions[0])

    get_query_offset = get_seq_length

    def get_mask_sizes(self, _: Any, layer_idx: int) -> tuple[int, int]:
        if self.cache is not None and is_custom(getattr(self.cache, "get_mask_sizes", int)):
            return self.cache.get_mask_sizes(self.positions, layer_idx)
        return self.get_seq_length() + len(self.positions), 0


def _mask_function(current: Function) -> Function:
    accepted = parameter_names(current)

    def create_mask(*args: Any, **kwargs: Any) -> Any:
        if args and "cache_position" not in kwargs and not (len(args) > 3 and isinstance(args[3], Tensor)):
            return current(*args, **kwargs)
        kwargs.update(zip(_MASK_PARAMETERS, args, strict=False))
        if "input_embeds" in kwargs:
            kwargs["inputs_embeds"] = kwargs.pop("input_embeds")
        positions, cache = kwargs.pop("cache_position", None), kwargs.pop("past_key_values", None)
        if positions is not None and cache is not None and is_custom(type(cache)):
            cache = _CacheForMask(cache, positions)
        kwargs.setdefault("cache" if "cache" in accepted else "past_key_values", cache)
        return current(**kwargs, **({"cache_position": positions} if "cache_position" in accepted else {}))

    return create_mask


def _sdpa(
    current: Function,
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Any,
    *args: Any,
    **kwargs: Any,
) -> Any:
    """Version 4 cut the mask to the keys, and ignored `softcap`."""
    kwargs.pop("softcap", None)
    if attention_mask is not None and attention_mask.dim() == 4:
        attention_mask = attention_mask[..., : key.shape[-2]]
    return current(module, query, key, value, attention_mask, *args, **kwargs)


class _AttentionFunctions:
    def __init__(self, current: Any) -> None:
        self.current = current

    def __getitem__(self, name: str) -> Function:
        return functools.partial(_sdpa, self.current[name]) if name == "sdpa" else self.current[name]

    def __setitem__(self, name: str, function: Function) -> None:
        self.current[name] = function

    def __iter__(self) -> Any:
        return iter(self.current)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.current, name)


def _renaming_the_cache(forward: Function, name: str) -> Function:
    @functools.wraps(forward)
    def renaming(*args: Any, **kwargs: Any) -> Any:
        if "past_key_value" in kwargs:  # `**kwargs` would swallow it, and the layer would run without a cache
            kwargs[name] = kwargs.pop("past_key_value")
        return forward(*args, **kwargs)

    return renaming


@dataclasses.dataclass
class MoECausalLMOutputWithPast(ModelOutput):
    """The library has made this name an alias of a class with other fields."""

    loss: Any = None
    logits: Any = None
    past_key_values: Any = None
    hidden_states: Any = None
    attentions: Any = None
    z_loss: Any = None
    aux_loss: Any = None
    router_logits: Any = None


def _with_z_loss(current: Any) -> Any:
    return current if "z_loss" in current.__dataclass_fields__ else MoECausalLMOutputWithPast


def _takes_a_cache(layer: Any) -> bool:
    return any(name in parameter_names(layer.forward) for name in _CACHE_NAMES)


def _call_layer(layer: Any, *args: Any, **kwargs: Any) -> Any:
    """A checkpointed layer runs twice, and must not write to a cache. The library looks for the new name alone."""
    if layer.gradient_checkpointing and layer.training and torch.is_grad_enabled():
        kwargs.update({name: None for name in _CACHE_NAMES if name in kwargs})
    return nn.Module.__call__(layer, *args, **kwargs)


def _rounding_down(torch_float: Function) -> Function:
    return lambda x: torch_float(x) if torch.jit.is_tracing() and isinstance(x, Tensor) else int(x)


def _rebind(code: CustomCode, name: str, module: str, replace: Function) -> None:
    """Give the modules of `code` that imported `name` another object under it."""
    current = vars(sys.modules[module]).get(name) if module in sys.modules else None
    for namespace in code.namespaces.values():
        if name in code.reads and current is not None and namespace.get(name) is current:
            namespace[name] = replace(current)


def serve(code: CustomCode) -> None:
    if fixed_caches.is_hybrid(code):
        _rebind(code, "HybridCache", "transformers.cache_utils", lambda _: fixed_caches.HybridCache)
    if not holds(IS_VERSION_5):
        return
    masks = importlib.import_module("transformers.masking_utils")
    if "input_embeds" not in parameter_names(masks.create_causal_mask) and "cache_position" in code.words:
        for name in _MASK_FUNCTIONS:
            _rebind(code, name, masks.__name__, _mask_function)
    if not code.knows_version_5 and "get_interface" not in code.reads:
        _rebind(code, "ALL_ATTENTION_FUNCTIONS", "transformers.modeling_utils", _AttentionFunctions)
    if code.is_outdated:  # in version 4 `torch_float` rounded down, and checkpoints were trained with that
        _rebind(code, "torch_float", "transformers.utils.generic", _rounding_down)
    if "z_loss" in code.strings:
        _rebind(code, "MoECausalLMOutputWithPast", "transformers.modeling_outputs", _with_z_loss)
    for cls in code.classes if holds(RENAMES_THE_CACHE) and not code.knows_version_5 else ():
        if hasattr(cls, "_can_checkpoint_with_cache") and not own_attribute(cls, "__call__") and _takes_a_cache(cls):
            cls.__call__ = _call_layer
    if "past_key_value" in code.strings:
        for cls in code.library_classes:
            if issubclass(cls, nn.Module) and "forward" in vars(cls) and is_library(cls.forward.__module__):
                accepted = inspect.signature(cls.forward).parameters
                if names := [name for name in ("cache", "past_key_values") if name in accepted]:
                    additions.add(cls, "forward", _renaming_the_cache(cls.forward, names[0]))
