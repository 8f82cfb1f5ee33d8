"""A few numbers that stand for a computed tensor, which another CPU may round differently and so defeat a digest."""

from __future__ import annotations

import hashlib
from typing import Any

from loadguard.cli.fingerprint import Entry

BLOCKS = 64

# sin(position * frequency) multiplies one rounding of the frequency by the position, so float32 needs far more than
# its own 1e-7. The narrow types get two steps of theirs.
TOLERANCE = 1e-4
COARSE_TOLERANCES = {"float16": 2**-9, "bfloat16": 2**-6}

# Of the largest block: what is left of an exact zero, such as sin(pi).
NOISE_FLOOR = 2**-23

LARGEST = 1e38  # stands for infinity in a mask, and keeps squares finite


def sketch(tensor: Any) -> tuple[tuple[float, float], ...]:
    """A weighted sum and the norm of each block. A small tensor has a block for each value."""
    import torch

    values = (torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor).reshape(-1)
    blocks = values.tensor_split(min(BLOCKS, len(values)))
    # Fixed weights of either sign, none near zero: roundings cancel, while a changed or moved value shows.
    noise = bytearray(hashlib.shake_128(b"loadguard").digest(len(blocks[0])))
    weights = torch.frombuffer(noise, dtype=torch.uint8).double()
    weights = torch.where(weights < 128, weights - 256, weights) / 256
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
