"""A fingerprint as a JSON file."""

from __future__ import annotations

import json
import math
from pathlib import Path
from typing import Any

from loadguard.cli import InputError
from loadguard.cli.files import read_text, write_atomically
from loadguard.cli.fingerprint import COMPUTED_KINDS, STORED_KINDS, Entry, Fingerprint

FORMAT_KEY = "loadguard_fingerprint"
FORMAT_VERSION = 1


def write(fingerprint: Fingerprint, path: Path) -> None:
    """One tensor a line and in a fixed order, so that a diff shows what changed."""
    tensors = ",".join(
        f"\n    {json.dumps(name)}: {json.dumps(_fields(entry))}" for name, entry in sorted(fingerprint.tensors.items())
    )
    ties = ",".join(f"\n    {json.dumps(names)}" for names in fingerprint.ties)
    lines = [
        f'"{FORMAT_KEY}": {FORMAT_VERSION}',
        f'"model": {json.dumps(fingerprint.model)}',
        f'"versions": {json.dumps(fingerprint.versions)}',
        f'"tensors": {{{tensors}\n  }}',
        f'"ties": [{ties}\n  ]',
    ]
    write_atomically(path, "{\n  " + ",\n  ".join(lines) + "\n}\n")


def _fields(entry: Entry) -> dict[str, Any]:
    return {field: value for field, value in entry._asdict().items() if field != "sketch" or value is not None}


def read(path: Path) -> Fingerprint:
    try:
        document = json.loads(read_text(path), object_pairs_hook=_without_repeats)
    except json.JSONDecodeError as error:
        raise InputError(f"{path}:{error.lineno}: not a fingerprint, because it is not JSON: {error.msg}") from error
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path}: damaged fingerprint: {error}") from error
    if not isinstance(document, dict) or FORMAT_KEY not in document:
        raise InputError(f"{path}: not a fingerprint. `loadguard verify MODEL --save FILE` writes one")
    if document[FORMAT_KEY] != FORMAT_VERSION:
        found = json.dumps(document[FORMAT_KEY])
        raise InputError(f"{path}: fingerprint format {found}, and this loadguard reads format {FORMAT_VERSION}")
    try:
        tensors = {name: _entry(name, fields) for name, fields in document["tensors"].items()}
        ties = [list(names) for names in document["ties"]]
        if unknown := [name for names in ties for name in names if name not in tensors]:
            raise ValueError(f"a tie names {unknown[0]}, which is not among the tensors")
        return Fingerprint(str(document.get("model", "")), dict(document.get("versions") or {}), tensors, ties)
    except KeyError as error:
        raise InputError(f"{path}: damaged fingerprint: it has no {error}") from error
    except (AttributeError, TypeError, ValueError) as error:
        raise InputError(f"{path}: damaged fingerprint: {error}") from error


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """After a careless merge a tensor is listed twice, and json would keep one of the two in silence."""
    table: dict[str, Any] = {}
    for key, value in pairs:
        if table.setdefault(key, value) != value:
            raise ValueError(f"{key} is listed twice")
    return table


def _entry(name: str, fields: dict[str, Any]) -> Entry:
    # A damaged entry must not pass for a changed model, or for a tensor that need not be compared.
    match fields:
        case {"kind": str(kind), "shape": list(shape), "dtype": str(dtype), "digest": str() | None as digest} if (
            kind in (*STORED_KINDS, *COMPUTED_KINDS) and all(isinstance(size, int | float) for size in shape)
        ):
            sketch = tuple((float(total), float(norm)) for total, norm in fields.get("sketch") or ())
            if all(math.isfinite(number) for block in sketch for number in block):
                return Entry(kind, tuple(shape), dtype, digest and digest.lower(), sketch or None)
    raise ValueError(f"the entry for {name} has a missing or invalid kind, shape, dtype, digest or sketch")
