"""Record what a constructor does under `torch.device("meta")`, and answer it when it reads a value."""

from __future__ import annotations

from types import MethodType
from typing import Any

import torch
from torch import Tensor
from torch.overrides import _get_current_function_mode_stack

from loadguard.core.call_stack import constructors_running
from loadguard.core.model import markers
from loadguard.core.notes import note_of, writable_note
from loadguard.core.recording import generators, seeds
from loadguard.core.recording.recipe import record_copy, recorded, storage_copy
from loadguard.core.recording.recorder import is_recording, observe
from loadguard.core.recording.value_reads import compute_now
from loadguard.core.tensors import is_meta_context, runs_eagerly, storage_of, unobserved
from loadguard.patches.arguments import Function

_is_compiling = torch.compiler.is_compiling


def device_context(original: Function, switch: Any) -> Function:
    """Only a meta context gets our handler, so that other default devices cost what they did."""

    def record_in(context: Any) -> None:
        if is_meta_context(context):
            context.run, context.switch = MethodType(type(context).__torch_function__, context), switch
            context.__torch_function__ = MethodType(observe, context)

    @runs_eagerly
    def __init__(self: Any, *args: Any, **kwargs: Any) -> None:
        original(self, *args, **kwargs)
        if switch.on and not _is_compiling():
            record_in(self)

    for mode in _get_current_function_mode_stack():
        record_in(mode)
    return __init__


def seed(original: Function, switch: Any) -> Function:
    """`torch.manual_seed` calls this. TorchScript and the compiler know that function itself by identity."""

    def _seed_custom_device(seed: int) -> None:
        if switch.on and not _is_compiling():
            generators.before_seeding()
            seeds.note_seed(seed if is_recording() and constructors_running() else None)
        original(seed)

    return _seed_custom_device


def deepcopy(original: Function, switch: Any) -> Function:
    def __deepcopy__(self: Tensor, memo: dict[Any, Any]) -> Tensor:
        with unobserved():
            is_known = self.is_meta or (markers.were_placed and note_of(self).marker is not None)
        if not is_known or id(self) in memo or not switch.on:
            return original(self, memo)
        copy = original(self, memo)
        with unobserved():
            _follow(self, copy, memo)
        return copy

    return __deepcopy__


def _follow(original: Tensor, copy: Tensor, memo: dict[Any, Any]) -> None:
    if not original.is_meta:
        markers.carry_over(original, copy)
    elif (recipe := recorded(original)) is not None and storage_of(copy) is not None:
        if isinstance(original, torch.nn.Parameter):
            record_copy(recipe, copy)
        else:  # a real tensor is copied with its whole storage, so copies of views stay views. A meta one is cloned.
            key = ("loadguard", recipe.token)
            if key not in memo:
                memo[key] = storage_copy(recipe)
            copy.data = recipe.view(memo[key])
        note, source = writable_note(storage_of(copy)), note_of(original)
        note.doubt, note.is_intended = source.doubt, source.is_intended
        if source.shared is not None:
            compute_now(copy)
