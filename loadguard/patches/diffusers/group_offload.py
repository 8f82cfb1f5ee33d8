"""A group that is offloaded to disk runs with its own, current weights."""

from __future__ import annotations

import os
import weakref
from typing import Any

from loadguard.core.model.unfilled import lacks_value
from loadguard.core.saving.offload_files import OffloadFile
from loadguard.core.tensors import storage_of
from loadguard.patches.arguments import Args, Function, Kwargs

_files: weakref.WeakKeyDictionary[Any, OffloadFile] = weakref.WeakKeyDictionary()  # by group


def offload(wrapped: Function, group: Any, args: Args, kwargs: Kwargs) -> Any:
    if group not in _files and _has_values(group):
        _give_file(group, group.safetensors_file_path)
    result = wrapped(*args, **kwargs)
    if (file := _files.get(group)) is not None:
        file.map_tensors()
    return result


def onload(wrapped: Function, group: Any, args: Args, kwargs: Kwargs) -> Any:
    if (file := _files.get(group)) is None:
        return wrapped(*args, **kwargs)
    if not file.is_current(lambda: _casts_layerwise(group)):
        file = _give_file(group, file.usual_path)
    result = wrapped(*args, **kwargs)
    file.note_onloaded()
    return result


def _has_values(group: Any) -> bool:
    """An empty model may be run on the files of an earlier process. diffusers itself rejects tensor subclasses."""
    tensors = group.key_to_tensor.values()
    if not tensors or str(group.offload_device) != "cpu" or any(storage_of(tensor) is None for tensor in tensors):
        return False
    return not (any(map(lacks_value, tensors)) and os.path.exists(group.safetensors_file_path))


def _casts_layerwise(group: Any) -> bool:
    """That hook gives the weights new memory twice in each call."""
    registries = (vars(layer).get("_diffusers_hook") for module in group.modules for layer in module.modules())
    return any("layerwise_casting" in registry.hooks for registry in registries if registry is not None)


def _give_file(group: Any, usual_path: str) -> OffloadFile:
    file = _files[group] = OffloadFile(group.key_to_tensor, usual_path)
    group.safetensors_file_path = file.path
    return file
