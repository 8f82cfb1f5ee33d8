"""A small record of a loaded model, and what differs between two of them. docs/verify.md describes the file."""

from __future__ import annotations

from typing import Any, NamedTuple

from loadguard.report import Finding

FORMAT_VERSION = 2

STORED_KINDS = ("parameter", "buffer")
COMPUTED_KINDS = ("non-persistent buffer", "attribute")
GIVEN = "given inputs"  # the run on the inputs of --inputs
CONFIG_FILE = "config file"  # the group of settings that shows whether config.json itself has changed

Settings = dict[str, dict[str, Any]]  # by group, such as "tokenizer" or "unet/config"


class Entry(NamedTuple):
    """One tensor."""

    kind: str
    shape: tuple[int, ...]
    dtype: str
    digest: str | None  # None: drawn afresh, so different on every load
    sketch: tuple[tuple[float, float], ...] | None = None  # for a computed tensor: see sketch.py
    quantiser: str | None = None  # the digest of the scales that are kept beside a quantised weight

    @property
    def is_stored(self) -> bool:
        return self.kind in STORED_KINDS


class Sketch(NamedTuple):
    """One output."""

    shape: tuple[int, ...]
    norm: float
    sums: tuple[float, ...]


class Run(NamedTuple):
    """One call of the model."""

    inputs: dict[str, Any]  # see behaviour/inputs.py
    tolerance: float
    outputs: dict[str, Sketch]
    modules: dict[str, Sketch]  # in the order in which they finished
    tokens: list[list[int]] | None = None  # of a generation


class Fingerprint(NamedTuple):
    model: str
    versions: dict[str, str]
    tensors: dict[str, Entry]  # a pipeline's names start with "component/"
    ties: list[list[str]]
    runs: dict[str, Run] = {}  # noqa: RUF012  Replaced, never changed.
    settings: Settings = {}  # noqa: RUF012
    format: int = FORMAT_VERSION


class Comparison(NamedTuple):
    differences: list[Finding]
    notes: list[Finding]  # what changed without changing the model
