"""Load the keys of a state dict that differ from the model's only by wrappers, or by a level that a library dropped."""

from __future__ import annotations

import re
from collections import OrderedDict
from collections.abc import Iterable, Mapping
from typing import Any

from torch import nn

from loadguard.core.keys import rematch, rerouted, saved_key
from loadguard.core.loading import loader_call
from loadguard.core.loading.loader_repair import fits, reads_keys_itself
from loadguard.core.model.slots import SAVED, locate, slots
from loadguard.patches.arguments import Args, Function, Kwargs
from loadguard.patches.transformers.library import levels
from loadguard.report import LoadError


def load(inner: Function, model: nn.Module, args: Args, kwargs: Kwargs) -> Any:
    state, *rest = args
    first = next(iter(state), None)
    if isinstance(first, str) and not _names_a_tensor(model, first):
        state = _renamed(model, state, [key for key in state if not _is_read_by_a_hook(model, key)])
    # Hooks and overrides read keys of their own, so for the rest only torch's answer tells which found no tensor.
    try:
        result = inner(state, *rest, **kwargs)
    except LoadError:
        raise
    except RuntimeError as error:
        missing, unexpected = (_listed(kind, str(error)) for kind in ("Missing", "Unexpected"))
        if "size mismatch" in str(error) or (renamed := _renamed(model, state, unexpected, missing)) is state:
            raise
    else:
        if (renamed := _renamed(model, state, result.unexpected_keys, result.missing_keys)) is state:
            return result
    return inner(renamed, *rest, **kwargs)


def _names_a_tensor(model: nn.Module, key: str) -> bool:
    module, name = locate(model, key)
    return module is not None and (name in module._parameters or name in module._buffers)


def _is_read_by_a_hook(model: nn.Module, key: Any) -> bool:
    """torch shows a key only to the modules along its path."""
    module: Any = model
    for step in key.split(".") if isinstance(key, str) else ():
        if reads_keys_itself(module):
            return True
        if step not in module._modules or (module := module._modules[step]) is None:
            return False
    return True


def _listed(kind: str, message: str) -> list[str]:
    line = re.search(rf'^\t{kind} key\(s\) in state_dict: "(.*)"\. $', message, re.MULTILINE)
    return line[1].split('", "') if line else []


def _renamed(model: nn.Module, state: Mapping[str, Any], strays: Iterable[str], missing: Any = None) -> Any:
    """`state` itself if no stray key fits a tensor that has none."""
    if not strays or missing == []:
        return state
    tensors = {saved_key(slot.name): slot.tensor for slot in slots(model, attributes=False) if slot.kind in SAVED}
    unused = {key for key in strays if key in state and key not in tensors}
    if missing is None:
        missing = [name for name in tensors if name not in state]
    pairs = rematch(unused, missing, {key for key in state if isinstance(key, str)} - unused, levels(model))
    pairs = {key: name for key, name in pairs.items() if fits(state[key], tensors.get(name))}
    if not pairs:
        return state
    loader_call.log(model, rerouted(pairs))
    renamed: Any = OrderedDict((pairs.get(key, key), value) for key, value in state.items())
    if (versions := getattr(state, "_metadata", None)) is not None:
        owners = {name.rpartition(".")[0]: key.rpartition(".")[0] for key, name in pairs.items()}
        renamed._metadata = {**versions, **{new: versions[old] for new, old in owners.items() if old in versions}}
    return renamed
