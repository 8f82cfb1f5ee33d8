"""A small record of a loaded model, and what differs between two of them. docs/ci.md describes the file."""

from __future__ import annotations

from typing import NamedTuple

STORED_KINDS = ("parameter", "buffer")
COMPUTED_KINDS = ("non-persistent buffer", "attribute")


class Entry(NamedTuple):
    """One tensor."""

    kind: str
    shape: tuple[int, ...]
    dtype: str
    digest: str | None  # None: drawn afresh, so different on every load
    sketch: tuple[tuple[float, float], ...] | None = None  # for a computed tensor: see sketch.py

    @property
    def is_stored(self) -> bool:
        return self.kind in STORED_KINDS


class Fingerprint(NamedTuple):
    model: str
    versions: dict[str, str]
    tensors: dict[str, Entry]  # a pipeline's names start with "component/"
    ties: list[list[str]]
