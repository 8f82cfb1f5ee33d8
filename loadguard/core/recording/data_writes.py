"""Noticing a write through `.data` to a recorded tensor after the meta context has ended.

torch gives `tensor.data` a count of writes of its own, so such a write leaves no trace. For as long as a model waits on
meta, `Tensor.data` hands out aliases of its recorded tensors that share one count, which their note holds.
"""

from __future__ import annotations

import weakref
from typing import Any

import torch
from torch import Tensor
from torch.nn import Parameter

from loadguard.core.notes import note_of
from loadguard.core.recording.recorder import is_recording
from loadguard.core.tensors import runs_eagerly, unobserved

_TORCHS_OWN = torch._C.TensorBase.data
_is_compiling = torch.compiler.is_compiling


class _Data:
    @runs_eagerly
    def __get__(self, tensor: Tensor | None, owner: type | None = None) -> Any:
        if tensor is None:
            return _TORCHS_OWN  # torch and tensor subclasses know it by identity
        alias = _TORCHS_OWN.__get__(tensor)
        if type(tensor) not in (Tensor, Parameter) or type(alias) is not Tensor or _is_compiling():
            return alias
        with unobserved():
            if not alias.is_meta or (note := note_of(alias)).token is None or alias.is_inference() or is_recording():
                return alias
            if torch._C._len_torch_dispatch_stack() or torch.is_inference_mode_enabled():
                return alias
            if note.data_writes is None:
                note.data_writes = torch.empty(0, device="meta")
            counted = note.data_writes.detach()
            _TORCHS_OWN.__set__(counted, alias)
            return counted

    @runs_eagerly
    def __set__(self, tensor: Tensor, value: Any) -> None:
        _TORCHS_OWN.__set__(tensor, value)


class _Interest:
    """`Tensor.data` is ours for as long as this lives."""

    def __init__(self) -> None:
        if "data" not in vars(Tensor):
            Tensor.data = _Data()
            weakref.finalize(self, stop).atexit = False


_interest: Any = lambda: None  # noqa: E731  As a dead weak reference answers.


def interest() -> object:
    """An object to hold on to for as long as writes should be noticed."""
    global _interest
    held = _interest()
    if held is None:
        _interest = weakref.ref(held := _Interest())
    return held


def stop() -> None:
    global _interest
    _interest = lambda: None  # noqa: E731
    if type(vars(Tensor).get("data")) is _Data:
        del Tensor.data
