"""The names of weight files, and which older ones a new save makes obsolete."""

from __future__ import annotations

import functools
import json
import os
import pickle
import re
from collections.abc import Collection
from typing import NamedTuple

import torch
from torch import Tensor

from loadguard.core.tensors import plain_torch, storage_of, values_differ

SAFETENSORS, PICKLE = "safetensors", "bin"
PIPELINE_INDEX = "model_index.json"

# The stem of each kind of model's file. `model.bin` and `pytorch_model.safetensors` belong to other tools.
_MODELS = {
    ("model", SAFETENSORS): "model",
    ("pytorch_model", PICKLE): "model",
    **{(stem, form): stem for stem in ("diffusion_pytorch_model", "adapter_model") for form in (SAFETENSORS, PICKLE)},
}
_STEM, _FORM, _VARIANT = r"(?P<stem>[a-z_]+)", r"\.(?P<form>safetensors|bin)", r"(?:\.(?P<variant>.+))?"
_NUMBER = r"-\d+-of-\d+"
_PATTERNS = [
    (role, re.compile(_STEM + pattern))
    for role, pattern in (
        ("shard", _VARIANT + _NUMBER + _FORM),
        ("shard", _NUMBER + _VARIANT + _FORM),  # of older diffusers, as is the second index
        ("index", _FORM + r"\.index" + _VARIANT + r"\.json"),
        ("index", _FORM + _VARIANT + r"\.index\.json"),
        ("single", _VARIANT + _FORM),
    )
]


class WeightFile(NamedTuple):
    name: str
    role: str  # single, index or shard
    model: str
    variant: str | None
    form: str


@functools.lru_cache(1024)
def parse(name: str) -> WeightFile | None:
    for role, pattern in _PATTERNS if f".{SAFETENSORS}" in name or f".{PICKLE}" in name else ():
        if (match := pattern.fullmatch(name)) and (model := _MODELS.get((match["stem"], match["form"]))):
            return WeightFile(name, role, model, match["variant"], match["form"])
    return None


def is_entry(name: str) -> bool:
    """Whether a load starts from this file, so that nothing loads without it."""
    return name == PIPELINE_INDEX or ((file := parse(name)) is not None and file.role != "shard")


def files_behind(entry: str) -> list[str]:
    """The files that hold the tensors: the shards of an index, or the single file itself."""
    if not entry.endswith(".json"):
        return [entry]
    with open(entry, "rb") as index:
        shards = set(json.load(index)["weight_map"].values())
    return [os.path.join(os.path.dirname(entry), shard) for shard in sorted(shards)]


def superseded(folder: str, written_to: str, written: Collection[str]) -> list[str]:
    """The older weights in `folder` that go, now that the files named `written` are in `written_to`.

    Every loader prefers safetensors. So pickles stay beside new safetensors, and safetensors stay beside new pickles
    only if they hold the same values: that is one model in two formats.
    """
    entries = [file for file in map(parse, written) if file and file.role != "shard"]
    older = [file for file in map(parse, os.listdir(folder) if entries else ()) if file and file.name not in written]
    gone: list[WeightFile] = []
    for new in entries:
        own = [file for file in older if (file.model, file.variant) == (new.model, new.variant)]
        own = [file for file in own if not os.path.isdir(os.path.join(folder, file.name))]
        preferred = [file for file in own if file.form == SAFETENSORS != new.form]
        starts = (os.path.join(folder, file.name) for file in preferred if file.role != "shard")
        if not all(hold_the_same(start, os.path.join(written_to, new.name)) for start in starts):
            gone += preferred
        gone += [file for file in own if file.form == new.form]
    return [file.name for file in gone]


def hold_the_same(entry: str, other: str, *, in_any_dtype: bool = False) -> bool | None:
    """Whether two saves are one model. None if one of them cannot be read whole."""
    from safetensors import SafetensorError

    try:
        with plain_torch():
            first, second = _mapped(entry), _mapped(other)
            both = first.keys() & second.keys()
            if not in_any_dtype and any(first[key].dtype != second[key].dtype for key in both):
                return False
            return (
                all(
                    first[key].shape == second[key].shape and not values_differ(first[key], second[key]) for key in both
                )
                and _adds_no_weight_to(first, both)
                and _adds_no_weight_to(second, both)
            )
    except (OSError, ValueError, LookupError, TypeError, RuntimeError, EOFError, SafetensorError, pickle.PickleError):
        return None


def _adds_no_weight_to(state: dict[str, Tensor], keys: Collection[str]) -> bool:
    """A pickle has a tied weight under each name, and safetensors under one. Old saves have position ids."""
    addresses = {state[key].data_ptr() for key in keys}
    return all(tensor.data_ptr() in addresses for tensor in state.values() if tensor.dtype != torch.int64)


def _mapped(entry: str) -> dict[str, Tensor]:
    from safetensors.torch import load_file

    state: dict[str, Tensor] = {}
    for file in files_behind(entry):
        is_safetensors = file.endswith(SAFETENSORS)
        state.update(load_file(file) if is_safetensors else torch.load(file, "cpu", weights_only=True, mmap=True))
    if not all(isinstance(value, Tensor) and storage_of(value) is not None for value in state.values()):
        raise TypeError("only ordinary tensors can be compared")
    return state
