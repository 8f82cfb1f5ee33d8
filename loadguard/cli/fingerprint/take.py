"""Taking the fingerprint of a loaded model, one tensor at a time."""

from __future__ import annotations

import hashlib
from collections.abc import Hashable, Iterator
from typing import Any

import torch

from loadguard.cli.fingerprint import COMPUTED_KINDS, STORED_KINDS, Entry, Fingerprint
from loadguard.cli.fingerprint.sketch import sketch
from loadguard.cli.output import Progress
from loadguard.core.loading.audit import components
from loadguard.core.model.slots import slots
from loadguard.core.model.unfilled import is_recomputed

DIGEST_LENGTH = 32  # hexadecimal digits


def take(model_or_pipeline: Any, model: str, versions: dict[str, str]) -> Fingerprint:
    held = {
        f"{component}/{slot.name}" if component else slot.name: slot
        for component, module in components(model_or_pipeline).items()
        for slot in slots(module)
        if not is_recomputed(slot)  # stale until the next forward
    }
    names_of: dict[Hashable, list[str]] = {}
    for name, slot in held.items():
        names_of.setdefault(_identity(slot.tensor), []).append(name)
    progress = Progress("reading tensors", sum(held[names[0]].tensor.numel() for names in names_of.values()))
    tensors = {}
    for names in names_of.values():
        tensor = held[names[0]].tensor
        digest = _digest(tensor)
        is_computed = all(held[name].kind in COMPUTED_KINDS for name in names)
        summary = sketch(tensor.detach().cpu()) if is_computed and _may_be_rounded(tensor) else None
        dtype = str(tensor.dtype).removeprefix("torch.")
        tensors.update({name: Entry(held[name].kind, tuple(tensor.shape), dtype, digest, summary) for name in names})
        progress.advance(tensor.numel())
    # Whether two computed tensors share their memory changes nothing that a model does.
    stored = (sorted(name for name in names if held[name].kind in STORED_KINDS) for names in names_of.values())
    return Fingerprint(model, versions, tensors, sorted(names for names in stored if len(names) > 1))


def _is_plain(tensor: Any) -> bool:
    return tensor.layout == torch.strided and not hasattr(tensor, "__tensor_flatten__")


def _identity(tensor: Any) -> Hashable:
    if _is_plain(tensor) and tensor.numel() and not tensor.is_meta:
        return tensor.device, tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype
    return id(tensor)


def _may_be_rounded(tensor: Any) -> bool:
    is_inexact = tensor.is_floating_point() or tensor.is_complex()
    return bool(is_inexact and _is_plain(tensor) and tensor.numel() and not tensor.is_meta)


def _digest(tensor: Any) -> str:
    digest = hashlib.sha256()
    for part in _plain_parts(tensor):
        if part.numel() and not part.is_meta:
            values = part.detach().cpu().resolve_conj().contiguous()
            digest.update(values.as_strided((values.numel(),), (1,)).view(torch.uint8).numpy())
    return digest.hexdigest()[:DIGEST_LENGTH]


def _plain_parts(tensor: Any) -> Iterator[Any]:
    if hasattr(tensor, "__tensor_flatten__"):  # a quantised weight: its integers and their scales
        for name in sorted(tensor.__tensor_flatten__()[0]):
            yield from _plain_parts(getattr(tensor, name))
    elif tensor.layout != torch.strided:
        sparse = tensor.detach().to_sparse_coo().coalesce()
        yield from (sparse.indices(), sparse.values())
    else:
        yield tensor.int_repr() if tensor.is_quantized else tensor
