"""The digest of the values of tensors."""

from __future__ import annotations

import hashlib
from collections.abc import Iterable, Iterator
from typing import Any

DIGEST_LENGTH = 32  # hexadecimal digits


def digest_of(tensors: Iterable[Any]) -> str:
    import torch

    digest = hashlib.sha256()
    for part in (part for tensor in tensors for part in _plain_parts(tensor)):
        if part.numel() and not part.is_meta:
            values = part.detach().cpu().resolve_conj().contiguous()
            digest.update(values.as_strided((values.numel(),), (1,)).view(torch.uint8).numpy())
    return digest.hexdigest()[:DIGEST_LENGTH]


def _plain_parts(tensor: Any) -> Iterator[Any]:
    import torch

    if hasattr(tensor, "__tensor_flatten__"):  # a quantised weight: its integers and their scales
        for name in sorted(tensor.__tensor_flatten__()[0]):
            yield from _plain_parts(getattr(tensor, name))
    elif tensor.layout != torch.strided:
        sparse = tensor.detach().to_sparse_coo().coalesce()
        yield from (sparse.indices(), sparse.values())
    else:
        yield tensor.int_repr() if tensor.is_quantized else tensor
