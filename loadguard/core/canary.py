"""Telling memory that nobody has filled from memory that somebody has.

A write through `.data`, numpy or a collective leaves no trace in torch. So a tensor that is known to be uninitialised
gets a marker at both ends, and counts as unfilled for as long as one of them is there.
"""

from __future__ import annotations

import ctypes
from typing import Any

import torch
from torch import Tensor

from loadguard.core.log import Ref
from loadguard.core.tensors import CPU, plain_torch, storage_of, storages_of

_MARKER = b"\xfd\x7f" * 4  # a NaN with a rare payload in every float format from 16 to 64 bits
_INFINITY = {torch.float16: 0x7C00, torch.bfloat16: 0x7F80, torch.float32: 0x7F80 << 16, torch.float64: 0x7FF0 << 48}
_ADDRESSABLE = ("cpu", "cuda", "mps", "xpu")


def plant(tensor: Tensor, recipe: Ref | None = None) -> bool:
    """Mark a real tensor as unfilled, if it can hold a marker. `recipe` is what its constructor would put there."""
    is_marked = False
    for part, storage in storages_of(tensor):
        offsets, width = _ends(part, storage)
        for offset in offsets:
            _write(storage, offset, _MARKER[:width])
        if offsets:
            storage._loadguard_canary = (offsets, width, recipe)
            is_marked = True
    return is_marked


def _ends(part: Tensor, storage: Any) -> tuple[tuple[int, ...], int]:
    """The offsets at which a tensor's markers go, if it can have any, and their width."""
    size, nbytes = part.element_size(), part.nbytes
    # Any single byte is a valid small integer.
    if storage.device.type not in _ADDRESSABLE or nbytes < (1 if part.dtype == torch.bool else 2):
        return (), 0
    start = part.storage_offset() * size
    if part.is_contiguous():
        width, end = min(nbytes, len(_MARKER)), start + nbytes
    else:
        last = sum((length - 1) * stride for length, stride in zip(part.shape, part.stride(), strict=True))
        width, end = min(size, len(_MARKER)), start + (last + 1) * size
    if end > storage.nbytes():  # FSDP frees the storage of a parameter that it is not using
        return (), 0
    return (start, end - width) if end - start >= 2 * width else (start,), width


def is_unfilled(tensor: Tensor) -> bool:
    if (storage := storage_of(tensor)) is not None:
        return _is_intact(storage)
    return any(_is_intact(storage) or _has_copied_marker(part, storage) for part, storage in storages_of(tensor))


def _has_copied_marker(part: Tensor, storage: Any) -> bool:
    """FSDP moves a short shard into padded memory, which has the marker's bytes but not our note of them."""
    offsets, width = _ends(part, storage) if part.is_floating_point() else ((), 0)
    return any(_read(storage, at, width) == _MARKER[:width] for at in offsets)


def mark_if_spread(tensor: Tensor) -> None:
    """Mark a tensor that has NaN at an end: it was computed or cast from marked memory. Not for loaded values."""
    storage = storage_of(tensor)
    if tensor.dtype not in _INFINITY or storage is None or hasattr(storage, "_loadguard_canary"):
        return
    (offsets, width), size = _ends(tensor, storage), tensor.element_size()
    for offset in (offsets[0], offsets[-1] + width - size) if offsets else ():
        magnitude = int.from_bytes(_read(storage, offset, size), "little") & ((1 << 8 * size - 1) - 1)
        if magnitude > _INFINITY[tensor.dtype]:
            plant(tensor)
            return


def recipe_of(tensor: Tensor) -> Ref | None:
    mark = getattr(storage_of(tensor), "_loadguard_canary", None)
    return mark[2] if mark else None


def copy_mark(original: Tensor, copy: Tensor) -> bool:
    """If `original` is unfilled, mark its cast, moved or cloned copy as well."""
    unfilled = is_unfilled(original)
    if unfilled:
        plant(copy, recipe_of(original))
    return unfilled


def _is_intact(storage: Any) -> bool:
    mark = getattr(storage, "_loadguard_canary", None)
    if mark is None:
        return False
    offsets, width, _ = mark
    for at in offsets:
        if at + width <= storage.nbytes() and _read(storage, at, width) == _MARKER[:width]:
            return True
    vars(storage).pop("_loadguard_canary", None)
    vars(storage).pop("_loadguard_leases", None)  # so the first-forward guard goes once nothing needs it
    return False


def _bytes_of(storage: Any, offset: int, width: int) -> Tensor:
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage, offset, (width,), (1,))


def _write(storage: Any, offset: int, data: bytes) -> None:
    if storage.device == CPU:
        ctypes.memmove(storage.data_ptr() + offset, data, len(data))
    else:
        with plain_torch():
            _bytes_of(storage, offset, len(data)).copy_(torch.tensor(list(data), dtype=torch.uint8))


def _read(storage: Any, offset: int, width: int) -> bytes:
    if storage.device == CPU:
        return ctypes.string_at(storage.data_ptr() + offset, width)
    with plain_torch():
        return bytes(_bytes_of(storage, offset, width).tolist())
