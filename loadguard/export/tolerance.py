"""When two arrays count as the same result."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np


def distances(actual: np.ndarray, expected: np.ndarray) -> np.ndarray:
    """Absolute differences, flat. Equal infinities, and NaN on both sides, are no distance apart."""
    actual, expected = actual.ravel(), expected.ravel()
    with np.errstate(invalid="ignore", over="ignore"):
        gaps = np.abs(np.subtract(actual, expected, dtype=np.result_type(actual, expected, np.float32)))
    if not np.isfinite(gaps.max(initial=0)):
        gaps[np.isnan(gaps)] = np.inf
        gaps[(actual == expected) | (np.isnan(actual) & np.isnan(expected))] = 0
    return gaps


class Tolerance(NamedTuple):
    absolute: float
    relative: float

    def agree(self, actual: np.ndarray, expected: np.ndarray) -> bool:
        if actual.shape != expected.shape:
            return False
        if expected.dtype.kind in "biu":
            return bool(np.array_equal(actual, expected))
        gaps = distances(actual, expected)
        if gaps.max(initial=0) <= self.absolute:
            return True
        sizes = np.abs(np.nan_to_num(expected.ravel(), posinf=0, neginf=0))
        # A value near zero carries the rounding error of the larger terms that cancelled in it. The lower quartile
        # stands for those, because a mean or a maximum would be swamped by the huge values that fill masked places.
        typical = np.quantile(sizes[sizes > 0], 0.25, method="lower") if sizes.any() else 0
        return bool((gaps <= self.absolute + self.relative * np.maximum(sizes, typical)).all())


FULL_PRECISION = Tolerance(1e-5, 1e-3)
HALF_PRECISION = Tolerance(1e-2, 5e-2)
