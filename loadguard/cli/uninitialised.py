"""Making uninitialised memory visible, so that a tensor which nothing filled is never right by luck."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator


@contextlib.contextmanager
def visible_uninitialised_memory() -> Iterator[None]:
    """Inside, torch.empty gives NaN, or the largest integer: torch's deterministic mode does that."""
    import torch

    mode = torch.get_deterministic_debug_mode()
    torch.set_deterministic_debug_mode("warn")  # use_deterministic_algorithms would import the compiler
    try:
        yield
    finally:
        torch.set_deterministic_debug_mode(mode)
