"""A few numbers that stand for a computed tensor or an output, which another CPU may round differently."""

from __future__ import annotations

import hashlib
import math
from collections.abc import Sequence
from typing import Any

from loadguard.cli.fingerprint import Entry, Sketch

BLOCKS = 64

# sin(position * frequency) multiplies one rounding of the frequency by the position, so float32 needs far more than
# its own 1e-7. The narrow types get two steps of theirs.
TOLERANCE = 1e-4
COARSE_TOLERANCES = {"float16": 2**-9, "bfloat16": 2**-6}

# Of the largest block: what is left of an exact zero, such as sin(pi).
NOISE_FLOOR = 2**-23

LARGEST = 1e38  # stands for infinity in a mask, and keeps squares finite
MASKED = 1e6  # an output past this is a mask, and would drown the rest


def fixed_bytes(count: int) -> bytes:
    return hashlib.shake_128(b"loadguard").digest(count)


def _fixed(count: int) -> Any:
    import torch

    return torch.frombuffer(bytearray(fixed_bytes(count + 1)), dtype=torch.uint8)[:count]


def noise(shape: Sequence[int]) -> Any:
    """The same values everywhere, between -2 and 2, and exact in 16 bits."""
    return ((_fixed(math.prod(shape)).float() - 127.5) / 64).reshape(tuple(shape))


def _weights(count: int) -> Any:
    """Fixed weights of either sign, none near zero: roundings cancel, while a changed or moved value shows."""
    weights = _fixed(count).double()
    return weights.where(weights >= 128, weights - 256) / 256


def output_sketch(tensor: Any, count: int) -> Sketch:
    """Each value goes into one sum with a fixed sign, so two sketches are about as far apart as their outputs."""
    import torch

    values = tensor.detach().cpu().reshape(-1)
    rows = torch.zeros(-(-len(values) // count), count, dtype=torch.float32)
    rows.view(-1)[: len(values)] = values
    norm = torch.linalg.vector_norm(rows.masked_fill_(~(rows.abs() < MASKED), 0), dtype=torch.float64)
    signs = _fixed(rows.numel()).view(rows.shape) < 128
    sums = rows.where(signs, -rows).sum(0, dtype=torch.float64)
    return Sketch(tuple(tensor.shape), _rounded(norm), tuple(map(_rounded, sums.tolist())))


def distance(old: Sketch, new: Sketch | None) -> float:
    """How far apart two outputs are, as a share of the larger norm."""
    if new is None or (old.shape, len(old.sums)) != (new.shape, len(new.sums)):
        return math.inf
    return max(math.dist(old.sums, new.sums), abs(old.norm - new.norm)) / max(old.norm, new.norm, 1e-30)


def sketch(tensor: Any) -> tuple[tuple[float, float], ...]:
    """A weighted sum and the norm of each block. A small tensor has a block for each value."""
    import torch

    values = (torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor).reshape(-1)
    blocks = values.tensor_split(min(BLOCKS, len(values)))
    weights = _weights(len(blocks[0]))
    sums = []
    for block in blocks:
        wide = block.double().nan_to_num(LARGEST).clamp_(-LARGEST, LARGEST)
        sums.append((_rounded(wide @ weights[: len(wide)]), _rounded(wide.norm())))
    return tuple(sums)


def _rounded(number: Any) -> float:
    return float(f"{float(number):.7g}")


def differ_only_in_rounding(old: Entry, new: Entry) -> bool:
    if not old.sketch or not new.sketch or len(old.sketch) != len(new.sketch):
        return False
    tolerance = COARSE_TOLERANCES.get(old.dtype, TOLERANCE)
    floor = NOISE_FLOOR * max(norm for _, norm in old.sketch)
    return all(
        max(abs(total - new_total), abs(norm - new_norm)) <= tolerance * norm + floor
        for (total, norm), (new_total, new_norm) in zip(old.sketch, new.sketch, strict=True)
    )
