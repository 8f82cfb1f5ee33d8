"""safetensors writes no two tensors that overlap in memory."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from torch import Tensor

from loadguard.core.tensors import storage_of


def overlapping(tensors: Iterable[tuple[str, Any]]) -> list[str]:
    """The names of those that need a copy of their own."""
    by_storage: dict[int, list[tuple[str, Tensor]]] = {}
    for name, tensor in tensors:
        if isinstance(tensor, Tensor) and (storage := storage_of(tensor)) is not None:
            by_storage.setdefault(id(storage), []).append((name, tensor))
    found = []
    for sharing in (sharing for sharing in by_storage.values() if len(sharing) > 1):
        taken = 0
        for start, end, name in sorted((*_bytes_of(tensor), name) for name, tensor in sharing if tensor.numel()):
            if start < taken:
                found.append(name)
            else:
                taken = end
    return found


def _bytes_of(tensor: Tensor) -> tuple[int, int]:
    last = sum((length - 1) * step for length, step in zip(tensor.shape, tensor.stride(), strict=True))
    return tensor.storage_offset() * tensor.element_size(), (tensor.storage_offset() + last + 1) * tensor.element_size()


def unshare(state: dict[str, Any]) -> None:
    for name in overlapping(state.items()):
        state[name] = state[name].clone()
