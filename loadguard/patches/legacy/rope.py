"""The settings of rotary embeddings as transformers 4 kept them: `rope_theta`, and `rope_scaling` or None."""

from __future__ import annotations

import collections
import copy
import dis
import functools
import itertools
import sys
from types import FrameType
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from transformers import modeling_rope_utils

from loadguard.patches.arguments import Function
from loadguard.patches.legacy import additions, attributes, callers
from loadguard.patches.legacy.custom_code import CustomCode, is_custom

_MOVED = ("rope_theta", "partial_rotary_factor")
_WORDS = frozenset({*_MOVED, "rope_scaling", "ROPE_INIT_FUNCTIONS"})
_READERS = attributes.Readers()
_KNOW_ROPE_TYPE = attributes.Readers()


def _parameters(config: Any) -> dict[str, Any]:
    parameters = getattr(config, "rope_parameters", None) or {}
    return parameters.get("full_attention") or parameters


def _moved(name: str, config: Any) -> Any:
    if name not in _parameters(config):
        raise AttributeError(f"{type(config).__name__!r} object has no attribute {name!r}")
    return _parameters(config)[name]


def _setting(config: Any, name: str, default: Any = None) -> Any:
    """Old code assigns to the attribute, so where there is one it is the later word."""
    return getattr(config, name, _parameters(config).get(name, default))


def moved_settings(config: Any) -> dict[str, Any]:
    return {name: value for name in _MOVED if (value := _setting(config, name)) is not None}


class _Scaling(dict[str, Any]):
    """The entries that version 4 had. Assignments reach the config."""

    stored: dict[str, Any]

    def __setitem__(self, key: str, value: Any) -> None:
        super().__setitem__(key, value)
        self.stored[key] = value

    def update(self, *args: Any, **kwargs: Any) -> None:
        for key, value in dict(*args, **kwargs).items():
            self[key] = value

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (dict(self),)


def scaling_of(config: Any, with_rope_type: bool = True) -> dict[str, Any] | None:
    stored = _parameters(config)
    scaling = _Scaling({key: value for key, value in stored.items() if key not in _MOVED})
    scaling.stored = stored
    if "type" in scaling and not with_rope_type:
        scaling.pop("rope_type", None)
    if not with_rope_type and scaling.get("original_max_position_embeddings", 0) == getattr(
        config, "original_max_position_embeddings", None
    ):
        del scaling["original_max_position_embeddings"]  # copied there by version 5
    return None if scaling in ({}, {"rope_type": "default"}) else scaling


def _read_scaling(config: Any) -> Any:
    config.rope_parameters  # noqa: B018  A config that never had the setting raises, as it did.
    return scaling_of(config, torch.compiler.is_compiling() or callers.reader(sys._getframe(2)) in _KNOW_ROPE_TYPE)


def _is_old_reader(frame: FrameType | None, config: Any) -> bool:
    return is_custom(type(config)) if frame is None else frame in _READERS


def _wants_moved(frame: FrameType | None, _: Any) -> bool:
    return frame is None or frame in _READERS


def default_frequencies(
    config: Any = None, device: Any = None, seq_len: Any = None, **given: Any
) -> tuple[Tensor, float]:
    if given.get("dim"):
        base, width = given["base"], given["dim"]
    else:
        head = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
        base, width = _setting(config, "rope_theta"), int(head * _setting(config, "partial_rotary_factor", 1.0))
    exponents = torch.arange(0, width, 2, dtype=torch.int64).to(device=device, dtype=torch.float) / width
    return 1.0 / base**exponents, 1.0


def _scaled_frequencies(kind: str, config: Any = None, device: Any = None, seq_len: Any = None, **given: Any) -> Any:
    """The library's function, on a copy of the config that holds the settings where it now looks for them."""
    if given.get("dim"):  # until 4.47 the settings could be arguments
        config = transformers.PretrainedConfig(head_dim=given["dim"], hidden_size=1, num_attention_heads=1)
        vars(config).update(given, rope_theta=given["base"], rope_parameters={"factor": given.get("factor")})
    parameters = {**_parameters(config), **moved_settings(config), "rope_type": kind}
    if kind == "longrope" and (first_length := getattr(config, "original_max_position_embeddings", None)):
        parameters["factor"] = config.max_position_embeddings / first_length
    config = copy.copy(config)
    config.rope_parameters = parameters
    return _FUNCTIONS.data[kind](config, device, seq_len=seq_len)


class _Functions(collections.UserDict[str, Function]):
    """`ROPE_INIT_FUNCTIONS`, sharing its entries with the library's dict."""

    def __getitem__(self, kind: str) -> Function:
        if sys._getframe(1) in _READERS:
            if kind == "default" and kind not in self.data:
                return default_frequencies
            if not is_custom(self.data[kind]):
                return functools.partial(_scaled_frequencies, kind)
        return self.data[kind]


_FUNCTIONS = _Functions()
_FUNCTIONS.data = modeling_rope_utils.ROPE_INIT_FUNCTIONS


def _takes_theta_from_scaling(code: CustomCode) -> bool:
    """`config.rope_scaling["rope_theta"]` works on version 5 alone."""
    for function in code.codes:
        if "rope_scaling" in function.co_names and "rope_theta" in function.co_consts:
            steps = [step for step in dis.get_instructions(function) if step.opname != "PUSH_NULL"]
            for before, step in itertools.pairwise(steps):
                if step.opname == "LOAD_CONST" and step.argval == "rope_theta" and "config" not in str(before.argval):
                    return before.argval not in ("self", "cfg", "kwargs", "pop")
    return False


def serve(code: CustomCode) -> None:
    if code.words.isdisjoint(_WORDS) or "rope_parameters" in code.words or _takes_theta_from_scaling(code):
        return
    _READERS.add(code.codes)
    if "rope_type" in code.strings:
        _KNOW_ROPE_TYPE.add(code.codes)
    for name in _MOVED:
        attributes.restore(transformers.PretrainedConfig, name, property(functools.partial(_moved, name)), _wants_moved)
    attributes.replace(transformers.PretrainedConfig, "rope_scaling", property(_read_scaling), _is_old_reader)
    if "ROPE_INIT_FUNCTIONS" in code.reads:
        holders = [names for names in code.namespaces.values() if "ROPE_INIT_FUNCTIONS" in names]
        for namespace in holders:
            if namespace["ROPE_INIT_FUNCTIONS"] is _FUNCTIONS.data:
                namespace["ROPE_INIT_FUNCTIONS"] = _FUNCTIONS
        if not holders:  # it is imported inside a function
            additions.add(modeling_rope_utils, "ROPE_INIT_FUNCTIONS", _FUNCTIONS)
    for cls in code.classes:  # the base class's `_init_weights` asks each rotary embedding for this
        if issubclass(cls, nn.Module) and "RotaryEmbedding" in cls.__name__ and "original_inv_freq" in code.reads:
            attributes.restore(cls, "compute_default_rope_parameters", staticmethod(default_frequencies), _is_library)


def _is_library(frame: FrameType | None, _: Any) -> bool:
    return frame is not None and callers.is_library(callers.module_of(frame))


def save_as_in_version_4(cls: Any, code: CustomCode) -> None:
    """A constructor that takes `rope_scaling` would not get it back from a file that says `rope_parameters`."""
    if "rope_scaling" not in code.defines:
        return
    inherited = cls.to_dict

    @functools.wraps(inherited)
    def to_dict(config: Any) -> dict[str, Any]:
        saved = inherited(config)
        if saved.get("rope_parameters") and (scaling := scaling_of(config, "rope_type" in code.strings)):
            del saved["rope_parameters"]
            saved.update(moved_settings(config))
            saved["rope_scaling"] = copy.deepcopy(scaling)
        return saved

    cls.to_dict = to_dict
