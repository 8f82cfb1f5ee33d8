"""`generate` for models that expect version 4's arguments. The decoding loops stay the library's own."""

from __future__ import annotations

import functools
import inspect
import sys
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from transformers import GenerationMixin, cache_utils

from loadguard.catalogue.legacy import HAS_LAYERED_CACHES, PASSES_POSITION_IDS, RENAMES_THE_CACHE
from loadguard.gates import holds
from loadguard.patches.arguments import Function, Kwargs, named
from loadguard.patches.legacy import attributes, callers, fixed_caches
from loadguard.patches.legacy.custom_code import CustomCode, is_custom, own_attribute
from loadguard.patches.legacy.model_methods import cache_in

_PREPARE, _UPDATE = "prepare_inputs_for_generation", "_update_model_kwargs_for_generation"
_NEW_ARGUMENTS = ("next_sequence_length", "is_first_iteration")
_CACHE_WORDS = frozenset({"Cache", "DynamicCache", "EncoderDecoderCache", "get_seq_length", "get_usable_length"})
_OWN_CACHE = "_cache_of_the_caller"  # the library takes nothing but a Cache under its own name


@functools.lru_cache(256)
def _parameters(function: Function) -> Mapping[str, inspect.Parameter]:
    return inspect.signature(function).parameters


def _takes(function: Function, name: str) -> bool:
    parameters = _parameters(function)
    return name in parameters or any(p.kind is p.VAR_KEYWORD for p in parameters.values())


def _old_name(model: Any) -> str:
    return "cache_params" if "cache_params" in _parameters(type(model).forward) else "past_key_values"


def _library_name(model: Any) -> str:
    return "cache" if holds(RENAMES_THE_CACHE) else _old_name(model)


def _length_of(cache: Any) -> int:
    if isinstance(cache, (tuple, list)):
        return cache[0][0].shape[2] if cache and isinstance(cache[0][0], Tensor) and cache[0][0].dim() > 2 else 0
    return int(cache.get_seq_length()) if hasattr(cache, "get_seq_length") else 0


def _positions(model: Any, length: int, device: Any, kwargs: Kwargs) -> Tensor:
    """The places in the sequence that the cache does not hold yet."""
    past = _length_of(next((kwargs[k] for k in (_OWN_CACHE, "cache", "past_key_values") if k in kwargs), None))
    embeds = kwargs.get("decoder_inputs_embeds" if model.config.is_encoder_decoder else "inputs_embeds")
    return torch.arange(length if embeds is None else embeds.shape[1], device=device)[past:]


def _start_of(*args: Any) -> tuple[int, Any, Kwargs]:
    """(length, device, model_kwargs). Until 4.51 the input ids stood for the first two."""
    return args if len(args) == 3 else (args[0].shape[1], args[0].device, args[1])


def _with_old_names(model: Any, kwargs: Kwargs) -> Kwargs:
    for name in ("cache", _OWN_CACHE):
        if name in kwargs:
            kwargs[_old_name(model)] = kwargs.pop(name)
    return kwargs


class Version4GenerationMixin(GenerationMixin):
    """What a model finds above its own methods. `can_generate` looks for the end of this name."""

    _first_cache = ""  # the kind that `generate` makes for the first step. Without one, the model makes its own.

    def prepare_inputs_for_generation(
        self,
        input_ids: Tensor,
        past_key_values: Any = None,
        attention_mask: Any = None,
        inputs_embeds: Any = None,
        cache_position: Any = None,
        **kwargs: Any,
    ) -> Kwargs:
        if cache_position is None:
            cache_position = torch.arange(_length_of(past_key_values), input_ids.shape[1], device=input_ids.device)
        has_encoder, forward = self.config.is_encoder_decoder, type(self).forward
        side = "decoder_" if has_encoder else ""
        inputs = {name: value for name, value in kwargs.items() if name != "labels"}
        if past_key_values is not None:
            inputs["past_key_values"] = past_key_values
        # A model may keep its state in its own layers, and be told no more than the positions.
        has_past = past_key_values is not None or "cache_position" in _parameters(forward)
        if has_past:
            input_ids = input_ids[:, -len(cache_position) :]
        if _takes(forward, "cache_position"):
            inputs["cache_position"] = cache_position
        if attention_mask is not None:
            inputs["attention_mask"] = attention_mask
        if inputs_embeds is not None and not has_encoder and int(cache_position[0]) < inputs_embeds.shape[1]:
            inputs.update(input_ids=None, inputs_embeds=inputs_embeds[:, int(cache_position[0]) :])
            length = inputs["inputs_embeds"].shape[1]
        else:
            inputs[f"{side}input_ids"] = input_ids.contiguous()
            length = input_ids.shape[1]
            if not has_encoder and _takes(forward, "inputs_embeds"):
                inputs["inputs_embeds"] = None
        mask, positions = inputs.get(f"{side}attention_mask"), f"{side}position_ids"
        if mask is not None and inputs.get(positions) is None and positions in _parameters(forward):
            inputs[positions] = (mask.long().cumsum(-1) - 1).masked_fill(mask == 0, 1)
        for name in (positions, "token_type_ids"):
            if inputs.get(name) is not None and has_past:
                inputs[name] = inputs[name][..., -length:].contiguous()
        return inputs

    def _update_model_kwargs_for_generation(
        self, outputs: Any, model_kwargs: Kwargs, is_encoder_decoder: bool = False, num_new_tokens: int = 1, **_: Any
    ) -> Kwargs:
        name, cache = cache_in(outputs)
        if name:
            model_kwargs[name if name == "state" else _old_name(self)] = cache
        if (types := model_kwargs.get("token_type_ids")) is not None:
            model_kwargs["token_type_ids"] = torch.cat([types, types[:, -1:].expand(-1, num_new_tokens)], dim=-1)
        mask_name = "decoder_attention_mask" if is_encoder_decoder else "attention_mask"
        if (mask := model_kwargs.get(mask_name)) is not None:
            model_kwargs[mask_name] = torch.cat([mask, mask.new_ones(len(mask), num_new_tokens)], dim=-1)
        if (done := model_kwargs.get("cache_position")) is not None:
            new = done[-1:] + torch.arange(1, num_new_tokens + 1, device=done.device)
            model_kwargs["cache_position"] = new[-1:] if model_kwargs.get("use_cache", True) else torch.cat([done, new])
        return model_kwargs

    def _prepare_position_ids_for_generation(self, *args: Any, **kwargs: Any) -> None:
        """They are derived from the mask at each step."""

    def _validate_model_kwargs(self, model_kwargs: Kwargs) -> None:
        super()._validate_model_kwargs(_with_old_names(self, dict(model_kwargs)))

    def _prepare_cache_for_generation(self, *args: Any, **kwargs: Any) -> None:
        """Also the last step before decoding, where what was done to the other arguments is undone."""
        prepare = super()._prepare_cache_for_generation
        given = named(prepare, args, kwargs)
        settings, model_kwargs, name = given["generation_config"], given["model_kwargs"], _library_name(self)
        rows = given["batch_size"] * max(settings.num_beams or 1, settings.num_return_sequences or 1)
        if model_kwargs.get("position_ids") is None:
            model_kwargs.pop("position_ids", None)
        if model_kwargs.get("attention_mask") is None and hasattr(settings, "_mask_length"):  # dropped as all ones
            model_kwargs["attention_mask"] = torch.ones(
                rows, settings._mask_length, dtype=torch.long, device=self.device
            )
        cache = model_kwargs.pop(name, None)
        is_assisted = settings.is_assistant or "assisted" in str(given.get("generation_mode")).lower()
        if isinstance(cache, cache_utils.Cache):
            model_kwargs[name] = cache
            prepare(*args, **kwargs)
        elif cache is not None:
            model_kwargs[_OWN_CACHE] = cache
        elif settings.use_cache is False:
            return
        elif self._first_cache == "hybrid":
            model_kwargs[name] = fixed_caches.HybridCache(self.config, rows, given["max_cache_length"])
        elif is_assisted or (settings.cache_implementation and self._first_cache):
            prepare(*args, **kwargs)
        elif self._first_cache:
            cache = cache_utils.DynamicCache()
            has_encoder = self.config.is_encoder_decoder or model_kwargs.get("encoder_outputs") is not None
            model_kwargs[name] = cache_utils.EncoderDecoderCache(cache, type(cache)()) if has_encoder else cache

    def _get_initial_cache_position(self, *args: Any) -> Kwargs:
        length, device, model_kwargs = _start_of(*args)
        if model_kwargs.get("cache_position") is None:
            model_kwargs["cache_position"] = _positions(self, length, device, model_kwargs)
        return model_kwargs

    def _prefill(self, input_ids: Tensor, generation_config: Any, model_kwargs: Kwargs, **options: Any) -> Any:
        generation_config.prefill_chunk_size = None  # old code would take a chunk for the whole sequence
        self._get_initial_cache_position(input_ids, model_kwargs)
        return super()._prefill(input_ids, generation_config, model_kwargs, **options)


def _preparing(prepare: Function) -> Function:
    def prepare_inputs(model: Any, *args: Any, **kwargs: Any) -> Any:
        kwargs = _with_old_names(model, {name: kwargs[name] for name in kwargs if name not in _NEW_ARGUMENTS})
        if not _takes(prepare, "cache_position"):
            kwargs.pop("cache_position", None)
        elif args and "cache_position" not in kwargs and _is_called_by_library():
            kwargs["cache_position"] = _positions(model, args[0].shape[1], args[0].device, kwargs)
        return prepare(model, *args, **kwargs)

    return prepare_inputs


def _updating(update: Function) -> Function:
    def update_kwargs(model: Any, outputs: Any, model_kwargs: Kwargs, *args: Any, **kwargs: Any) -> Kwargs:
        if not _is_called_by_library():
            return update(model, outputs, model_kwargs, *args, **kwargs)
        kwargs = {name: value for name, value in kwargs.items() if _takes(update, name)}
        model_kwargs = update(model, outputs, _with_old_names(model, model_kwargs), *args, **kwargs)
        if (cache := model_kwargs.pop(_old_name(model), None)) is not None:
            model_kwargs[_library_name(model)] = cache
        return model_kwargs

    return update_kwargs


def _starting(start: Function) -> Function:
    def initial_position(model: Any, *args: Any) -> Kwargs:
        length, device, model_kwargs = _start_of(*args)
        inputs = (length, device) if len(_parameters(start)) > 3 else (torch.empty(1, length, device=device),)
        result = start(model, *inputs, _with_old_names(model, dict(model_kwargs)))
        model_kwargs["cache_position"] = result.get("cache_position")
        return model_kwargs

    return initial_position


def _reordering(reorder: Any) -> Function:
    def reorder_cache(model: Any, cache: Any, beam_idx: Tensor) -> Any:
        if isinstance(cache, cache_utils.Cache):  # the model's own method is for tuples
            cache.reorder_cache(beam_idx)
            return cache
        return reorder.__get__(model, type(model))(cache, beam_idx)

    return reorder_cache


def _renaming(prepare: Function) -> Function:
    """For a subclass of a library model that prepares its own inputs, in the way of the running release."""

    def prepare_inputs(model: Any, *args: Any, **kwargs: Any) -> Any:
        inputs = prepare(model, *args, **(_with_old_names(model, kwargs) if is_custom(prepare) else kwargs))
        return inputs if "cache" in _parameters(type(model).forward) else _with_old_names(model, inputs)

    return prepare_inputs


def _is_called_by_library() -> bool:
    return callers.is_library(callers.module_of(sys._getframe(2)))


def _wrap(cls: type, name: str, wrapper: Function) -> None:
    """Around the model's own method, where the library's calls arrive."""
    method = inspect.getattr_static(cls, name)
    if not hasattr(method, "_is_for_version_4"):
        wrapped: Any = wrapper(method)
        if not isinstance(method, (staticmethod, classmethod)):
            functools.update_wrapper(wrapped, method)
        wrapped._is_for_version_4 = True
        setattr(cls, name, wrapped)


def _as_written(cls: type) -> type:
    """The Auto classes add GenerationMixin to remote code through a subclass of the same name."""
    first, *others = cls.__bases__
    return first if others == [GenerationMixin] and first.__name__ == cls.__name__ and is_custom(first) else cls


def _expects_version_4(cls: Any, code: CustomCode) -> bool:
    prepare = own_attribute(cls, _PREPARE)
    if not issubclass(_as_written(cls), GenerationMixin):
        return prepare is not None or ("generate" in code.reads and issubclass(cls, GenerationMixin))
    taken = {name for method in (prepare, own_attribute(cls, "forward")) if method for name in _parameters(method)}
    if taken.isdisjoint(("past_key_values", "cache_params", "cache_position", "mems")) or "cache" in taken:
        return prepare is not None and code.is_outdated
    takes_tuples = own_attribute(cls, "_reorder_cache") is not None and code.words.isdisjoint(_CACHE_WORDS)
    derives_positions = prepare is not None and "cumsum" in inspect.unwrap(prepare).__code__.co_names
    return (
        code.is_outdated
        or holds(RENAMES_THE_CACHE)
        or (holds(HAS_LAYERED_CACHES) and (takes_tuples or "_supports_cache_class" in code.defines))
        or (holds(PASSES_POSITION_IDS) and derives_positions)
        or ("cache_position" in taken and not hasattr(GenerationMixin, "_get_initial_cache_position"))
    )


def _first_cache(cls: Any, code: CustomCode) -> str:
    if fixed_caches.is_hybrid(code):
        return "hybrid"
    has_own_kind = any("Cache" in each.__name__ for each in code.classes) or getattr(cls, "_is_stateful", False)
    # Code from before 4.42 takes any cache, even an empty one, to mean that the first step is over.
    is_early = own_attribute(cls, "_reorder_cache") or (code.lost and "_supports_cache_class" not in code.defines)
    makes_one = is_early and own_attribute(cls, _PREPARE) is not None and "DynamicCache" in code.reads
    takes_one = "past_key_values" in _parameters(cls.forward) and not code.words.isdisjoint(_CACHE_WORDS)
    return "dynamic" if takes_one and not has_own_kind and not makes_one else ""


def serve(cls: Any, code: CustomCode) -> bool:
    """Whether the class needed it."""
    if not issubclass(cls, Version4GenerationMixin):
        if not code.words.isdisjoint(_NEW_ARGUMENTS) or not _expects_version_4(cls, code):
            return False
        library = [base for base in cls.__mro__ if callers.is_library(base.__module__) and base is not GenerationMixin]
        if any(_PREPARE in vars(base) or _UPDATE in vars(base) for base in library):
            if holds(RENAMES_THE_CACHE):
                _wrap(cls, _PREPARE, _renaming)
            return holds(RENAMES_THE_CACHE)
        attributes.insert_base(cls, Version4GenerationMixin)
    cls._first_cache = _first_cache(cls, code)
    _wrap(cls, _PREPARE, _preparing)
    _wrap(cls, _UPDATE, _updating)
    for name, wrapper in (("_reorder_cache", _reordering), ("_get_initial_cache_position", _starting)):
        if own_attribute(cls, name) is not None:
            _wrap(cls, name, wrapper)
    return True
