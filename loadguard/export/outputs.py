"""Outputs as flat, named arrays, and which of the model's outputs each of the file's stands for."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch.utils import _pytree

from loadguard.export.tolerance import Tolerance

Outputs = dict[str, np.ndarray]


def flatten(value: Any, name: str = "") -> Iterator[tuple[str, np.ndarray]]:
    """The tensors in `value`, in the order that the exporters use. What has no name of its own is `output.0` etc."""
    if isinstance(value, torch.Tensor):
        value = value.detach()
        yield name or "output", (value.float() if value.dtype == torch.bfloat16 else value).numpy().copy()
    elif isinstance(value, np.ndarray):
        yield name or "output", value
    elif isinstance(value, int | float):
        yield name or "output", np.asarray(value)
    elif isinstance(value, Mapping):
        for key, item in value.items():
            yield from flatten(item, f"{name}.{key}" if name else str(key))
    elif isinstance(value, tuple) and hasattr(value, "_asdict"):
        yield from flatten(value._asdict(), name)
    elif isinstance(value, tuple | list):
        for position, item in enumerate(value):
            yield from flatten(item, f"{name or 'output'}.{position}")
    elif dataclasses.is_dataclass(value):
        yield from flatten({field.name: getattr(value, field.name) for field in dataclasses.fields(value)}, name)
    elif type(value) in _pytree.SUPPORTED_NODES:  # such as a key-value cache that was registered for torch.export
        yield from flatten(_pytree.tree_leaves(value), name)


def pair(exported: Outputs, expected: Outputs, tolerance: Tolerance) -> dict[str, str]:
    """File output -> model output: by name, else by position, else (where the counts differ) by value or rank."""
    pairs = {name: name for name in exported if name in expected}
    unnamed = [name for name in exported if name not in pairs]
    free = [name for name in expected if name not in pairs]
    if len(unnamed) == len(free):
        return pairs | dict(zip(unnamed, free, strict=True))
    for fits in (tolerance.agree, lambda a, b: a.shape == b.shape, lambda a, b: a.ndim == b.ndim):
        for name in unnamed:
            candidates = [other for other in free if name not in pairs and fits(exported[name], expected[other])]
            if candidates:
                pairs[name] = candidates[0]
                free.remove(candidates[0])
    return pairs
