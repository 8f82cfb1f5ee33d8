"""Fit an adapter's keys to the model before peft drops those that it does not know."""

from __future__ import annotations

from typing import Any

from torch import nn

from loadguard.core.keys import rematch, rerouted, saved_key
from loadguard.core.loading import loader_call
from loadguard.core.model.slots import slots
from loadguard.patches.transformers.library import levels

PREFIX = "base_model.model."


def fitted(model: nn.Module, adapter_name: str, state: Any) -> Any:
    # An adapter's file spells its names without these segments.
    unsaved = {adapter_name, "modules_to_save"}
    paths = (saved_key(slot.name).split(".") for slot in slots(model, attributes=False))
    names = {".".join(segment for segment in path if segment not in unsaved) for path in paths}
    prefix = "" if any(name.startswith(PREFIX) for name in names) else PREFIX
    keys = {key.removeprefix(prefix): key for key in state}
    if keys.keys() <= names:
        return state
    pairs = rematch(keys.keys() - names, names - keys.keys(), names & keys.keys(), levels(model))
    renamed = {keys[bare]: keys[bare].removesuffix(bare) + name for bare, name in pairs.items()}
    loader_call.log(model, rerouted(renamed))
    return {renamed.get(key, key): value for key, value in state.items()} if renamed else state
