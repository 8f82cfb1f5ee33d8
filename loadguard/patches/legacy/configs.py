"""The fields that every config had in transformers 4."""

from __future__ import annotations

import copy
import functools
import inspect
import re
import sys
import weakref
from types import FrameType
from typing import Any

import transformers

from loadguard.catalogue.legacy import OMITS_NESTED_DEFAULTS
from loadguard.catalogue.schema import within
from loadguard.core.call_stack import frames
from loadguard.patches.arguments import Kwargs
from loadguard.patches.legacy import additions, attributes, callers, rope
from loadguard.patches.legacy.custom_code import CustomCode, is_custom
from loadguard.wrapping import parameter_names

_MODEL_DEFAULTS: dict[str, Any] = {
    **dict.fromkeys(("bos_token_id", "eos_token_id", "pad_token_id", "sep_token_id", "decoder_start_token_id")),
    **dict.fromkeys(("cross_attention_hidden_size", "finetuning_task", "task_specific_params")),
    **dict.fromkeys(("tokenizer_class", "prefix", "_commit_hash")),
    **dict.fromkeys(("is_decoder", "add_cross_attention", "tie_encoder_decoder"), False),
    **dict.fromkeys(("torchscript", "use_bfloat16", "tf_legacy_loss"), False),
    "tie_word_embeddings": True,
    "pruned_heads": {},
}
_GENERATION_DEFAULTS: dict[str, Any] = {
    **dict.fromkeys(("bad_words_ids", "forced_bos_token_id", "forced_eos_token_id", "suppress_tokens")),
    **dict.fromkeys(("begin_suppress_tokens", "exponential_decay_length_penalty")),
    **dict.fromkeys(("do_sample", "early_stopping", "output_scores", "return_dict_in_generate"), False),
    **dict.fromkeys(("min_length", "no_repeat_ngram_size", "encoder_no_repeat_ngram_size"), 0),
    **dict.fromkeys(("num_beams", "num_beam_groups", "num_return_sequences"), 1),
    **dict.fromkeys(("temperature", "top_p", "typical_p", "repetition_penalty", "length_penalty"), 1.0),
    "diversity_penalty": 0.0,
    "max_length": 20,
    "remove_invalid_values": False,
    "top_k": 50,
}
DEFAULTS = _MODEL_DEFAULTS | _GENERATION_DEFAULTS
_DROPPED = frozenset({*_GENERATION_DEFAULTS, "use_cache"})  # transformers 5 discards these arguments

# For each custom class that may have been written for version 4: the generation settings that are fields of it.
_fields: weakref.WeakKeyDictionary[type, set[str] | None] = weakref.WeakKeyDictionary()
_read_by_models: set[str] = set()


def _wants_default(name: str, frame: FrameType | None, config: Any) -> bool:
    is_own = is_custom(type(config))
    if frame is None:
        return is_own and name in _read_by_models
    if not is_own:  # it may have discarded a generation setting, whose default would then be wrong
        return frame in attributes.CUSTOM and name in _MODEL_DEFAULTS and callers.needs_attribute(frame)
    is_expected = frame in attributes.CUSTOM or callers.is_library(callers.module_of(frame))
    return frame in attributes.OUTDATED or (is_expected and callers.needs_attribute(frame))


def _default(name: str, _: Any) -> Any:
    return copy.copy(DEFAULTS[name])


def serve(code: CustomCode) -> None:
    """Give the code of a model or config the fields that it reads."""
    attributes.CUSTOM.add(code.codes)
    if code.is_outdated:
        attributes.OUTDATED.add(code.codes)
    _read_by_models.update(code.needs(*DEFAULTS))
    for name in DEFAULTS.keys() & (DEFAULTS if code.is_outdated else code.reads):
        default, rule = property(functools.partial(_default, name)), functools.partial(_wants_default, name)
        attributes.restore(transformers.PretrainedConfig, name, default, rule)
    rope.serve(code)


def complete(config: Any, arguments: Kwargs) -> None:
    """The base class has built a custom config. Give it back the settings that were discarded."""
    cls = type(config)
    if cls not in _fields:
        with additions.lock:
            _fields[cls] = _meet(cls)
    if (fields := _fields[cls]) is None:
        return
    for name in _DROPPED.intersection(arguments).difference(vars(config)):
        if name in fields or _is_from_file() or _is_read_nearby(cls, name):
            fields.add(name)
            setattr(config, name, arguments[name])
    if fields - {"use_cache"} and "_get_generation_parameters" not in vars(cls):
        cls._get_generation_parameters = functools.partialmethod(_generation_parameters, fields)


def _meet(cls: type) -> set[str] | None:
    code = CustomCode(cls)
    has_fields = any(inspect.get_annotations(base) for base in cls.__mro__ if is_custom(base))
    if code.knows_version_5 or (has_fields and not any(each.co_name == "__init__" for each in code.codes)):
        return None
    serve(code)
    rope.save_as_in_version_4(cls, code)
    return set(_DROPPED & (code.reads | code.strings))


def _generation_parameters(config: Any, fields: set[str]) -> Kwargs:
    """transformers 5 neither saves nor generates with these in a config, unless they are dataclass fields."""
    found = transformers.PretrainedConfig._get_generation_parameters(config)
    return {name: value for name, value in found.items() if name not in fields}


def inherit_constructor(cls: Any) -> None:
    """Take off the generated constructor of a class that adds no fields to one with a constructor of its own."""
    inherited = inspect.unwrap(super(cls, cls).__init__)
    if not inspect.isfunction(inherited) or not is_custom(inherited) or inherited.__code__.co_filename == "<string>":
        return
    if not inspect.get_annotations(cls) and vars(cls).keys().isdisjoint(("__post_init__", *parameter_names(inherited))):
        del cls.__init__


def with_omitted_settings(cls: type, saved: Kwargs) -> Kwargs:
    """Until 4.49 a nested config was saved without what equalled both its own and the outer class's defaults.

    The library has since changed its default `rope_theta` for some, so the outer class has to say what it was.
    """
    version = re.match(r"\d+\.\d+", str(saved.get("transformers_version")))
    nested = [key for key, value in saved.items() if isinstance(value, dict) and "model_type" in value]
    if not (nested and version and within(version[0], OMITS_NESTED_DEFAULTS)) or getattr(cls, "is_composition", False):
        return saved
    if not any("rope_theta" not in saved[key] for key in nested) or "rope_theta" not in CustomCode(cls).strings:
        return saved
    defaults, saved = cls(), dict(saved)
    for key in nested:
        inner = getattr(defaults, key, None)
        if getattr(inner, "model_type", None) == saved[key]["model_type"] and not is_custom(type(inner)):
            saved[key] = {**rope.moved_settings(inner), **saved[key]}
    return saved


def _is_from_file() -> bool:
    """transformers 5 cannot have written such a setting to a config file."""
    return any(
        f.f_code.co_name in ("from_dict", "from_json_file") and callers.is_library(callers.module_of(f))
        for f in frames()
    )


def _is_read_nearby(cls: type, name: str) -> bool:
    """Whether a model that takes this config reads `name`."""
    base = getattr(sys.modules.get("transformers.modeling_utils"), "PreTrainedModel", None)
    pending = base.__subclasses__() if base else []
    while pending:
        model = pending.pop()
        pending += model.__subclasses__()
        if model.config_class is cls and name in CustomCode(model).reads:
            return True
    return False
