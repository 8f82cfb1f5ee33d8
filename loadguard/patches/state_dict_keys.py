"""Load the keys of a state dict that differ from the model's only by wrappers, or by a level that a library dropped."""

from __future__ import annotations

from collections import OrderedDict
from typing import Any

from torch import nn

from loadguard.core import load
from loadguard.core.keys import rematch, rerouted
from loadguard.patches._calls import Args, Function, Kwargs, named
from loadguard.patches._transformers import levels
from loadguard.report import LoadError


def load_state_dict(wrapped: Function, model: nn.Module, args: Args, kwargs: Kwargs) -> Any:
    # Hooks and overrides read keys of their own, so only torch's answer tells which keys found no tensor.
    try:
        result = wrapped(*args, **kwargs)
    except LoadError:
        raise
    except RuntimeError as error:
        if "Missing key(s)" not in str(error) or "Unexpected key(s)" not in str(error) or "size mismatch" in str(error):
            raise
        call = named(wrapped, args, kwargs)
        state = _renamed(model, call["state_dict"], wrapped(**{**call, "strict": False}))
        if state is None:
            raise
    else:
        running = load.current()
        if not (result.missing_keys and result.unexpected_keys) or (running is not None and running.is_reading):
            return result
        call = named(wrapped, args, kwargs)
        state = _renamed(model, call["state_dict"], result)
        if state is None:
            return result
    return wrapped(**{**call, "state_dict": state})


def _renamed(model: nn.Module, state: Any, outcome: Any) -> Any:
    strays = {key for key in outcome.unexpected_keys if key in state}
    pairs = rematch(strays, outcome.missing_keys, set(state) - strays, levels(model))
    if not pairs:
        return None
    load.note_repairs(model, rerouted(pairs))
    renamed: Any = OrderedDict((pairs.get(key, key), value) for key, value in state.items())
    if (versions := getattr(state, "_metadata", None)) is not None:
        owners = {name.rpartition(".")[0]: key.rpartition(".")[0] for key, name in pairs.items()}
        renamed._metadata = {**versions, **{new: versions[old] for new, old in owners.items() if old in versions}}
    return renamed
