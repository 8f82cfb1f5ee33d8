"""Making uninitialised memory visible, so that a tensor which nothing filled is never right by luck."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator


@contextlib.contextmanager
def visible_uninitialised_memory() -> Iterator[None]:
    """Inside, torch.empty gives NaN, or the largest integer: torch's deterministic mode does that."""
    import torch

    enabled = torch.are_deterministic_algorithms_enabled()
    warn_only = torch.is_deterministic_algorithms_warn_only_enabled()
    torch.use_deterministic_algorithms(True, warn_only=True)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(enabled, warn_only=warn_only)
