"""A fingerprint as a JSON file."""

from __future__ import annotations

import json
import math
from pathlib import Path
from typing import Any

from loadguard.cli import InputError
from loadguard.cli.files import read_text, write_atomically
from loadguard.cli.fingerprint import COMPUTED_KINDS, FORMAT_VERSION, STORED_KINDS, Entry, Fingerprint, Run, Sketch

FORMAT_KEY = "loadguard_fingerprint"
MOST_INPUT_VALUES = 2**26


def write(fingerprint: Fingerprint, path: Path) -> None:
    """One tensor, setting or module a line and in a fixed order, so that a diff shows what changed."""
    ties = ",".join(f"\n    {json.dumps(names)}" for names in fingerprint.ties)
    tensors = {name: json.dumps(_fields(entry)) for name, entry in sorted(fingerprint.tensors.items())}
    settings = {name: _table(_dumped(dict(sorted(group.items()))), 2) for name, group in fingerprint.settings.items()}
    document = {
        **_dumped({FORMAT_KEY: FORMAT_VERSION, "model": fingerprint.model, "versions": fingerprint.versions}),
        "settings": _table(dict(sorted(settings.items())), 1),
        "tensors": _table(tensors, 1),
        "ties": f"[{ties}\n  ]",
        "runs": _table({name: _run_text(run) for name, run in fingerprint.runs.items()}, 1),
    }
    write_atomically(path, _table(document, 0) + "\n")


def _dumped(values: dict[str, Any]) -> dict[str, str]:
    return {name: json.dumps(value) for name, value in values.items()}


def _table(texts: dict[str, str], depth: int) -> str:
    margin = "\n" + "  " * depth
    return "{" + ",".join(f"{margin}  {json.dumps(name)}: {text}" for name, text in texts.items()) + margin + "}"


def _run_text(run: Run) -> str:
    plain = _dumped({"inputs": run.inputs, "tokens": run.tokens, "tolerance": run.tolerance})
    return _table(plain | {"outputs": _table(_dumped(run.outputs), 3), "modules": _table(_dumped(run.modules), 3)}, 2)


def _fields(entry: Entry) -> dict[str, Any]:
    return {field: value for field, value in entry._asdict().items() if field == "digest" or value is not None}


def read(path: Path) -> Fingerprint:
    try:
        document = json.loads(read_text(path), object_pairs_hook=_without_repeats)
    except json.JSONDecodeError as error:
        raise InputError(f"{path}:{error.lineno}: not a fingerprint, because it is not JSON: {error.msg}") from error
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path}: damaged fingerprint: {error}") from error
    if not isinstance(document, dict) or FORMAT_KEY not in document:
        raise InputError(f"{path}: not a fingerprint. `loadguard verify MODEL --save FILE` writes one")
    if (version := document[FORMAT_KEY]) not in (1, FORMAT_VERSION):
        found = json.dumps(version)
        raise InputError(f"{path}: fingerprint format {found}, and this loadguard reads formats 1 to {FORMAT_VERSION}")
    try:
        tensors = {name: _entry(name, fields) for name, fields in document["tensors"].items()}
        ties = [list(names) for names in document["ties"]]
        if unknown := [name for names in ties for name in names if name not in tensors]:
            raise ValueError(f"a tie names {unknown[0]}, which is not among the tensors")
        runs = {name: _run(name, fields) for name, fields in document["runs"].items()} if version > 1 else {}
        settings = {name: dict(group.items()) for name, group in document["settings"].items()} if version > 1 else {}
        origin = str(document.get("model", "")), dict(document.get("versions") or {})
        return Fingerprint(*origin, tensors, ties, runs, settings, version)
    except KeyError as error:
        raise InputError(f"{path}: damaged fingerprint: it has no {error}") from error
    except (AttributeError, TypeError, ValueError) as error:
        raise InputError(f"{path}: damaged fingerprint: {error}") from error


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """After a careless merge a tensor is listed twice, and json would keep one of the two in silence."""
    table: dict[str, Any] = {}
    for key, value in pairs:
        if key in table and table[key] != value:
            raise ValueError(f"{key} is listed twice")
        table[key] = value
    return table


def _entry(name: str, fields: dict[str, Any]) -> Entry:
    # A damaged entry must not pass for a changed model, or for a tensor that need not be compared.
    match fields:
        case {"kind": str(kind), "shape": list(shape), "dtype": str(dtype), "digest": str() | None as digest} if (
            kind in (*STORED_KINDS, *COMPUTED_KINDS) and all(isinstance(size, int | float) for size in shape)
        ):
            sketch = tuple((float(total), float(norm)) for total, norm in fields.get("sketch") or ())
            if all(math.isfinite(number) for block in sketch for number in block):
                return Entry(
                    kind, tuple(shape), dtype, digest and digest.lower(), sketch or None, fields.get("quantiser")
                )
    raise ValueError(f"the entry for {name} has a missing or invalid kind, shape, dtype, digest or sketch")


def _run(name: str, fields: dict[str, Any]) -> Run:
    outputs, modules = (
        {key: Sketch(tuple(shape), float(norm), tuple(map(float, sums))) for key, (shape, norm, sums) in table.items()}
        for table in (fields["outputs"], fields["modules"])
    )
    tokens = fields["tokens"] and [list(map(int, step)) for step in fields["tokens"]]
    run = Run(dict(fields["inputs"].items()), float(fields["tolerance"]), outputs, modules, tokens)
    numbers = (number for each in outputs.values() for number in (each.norm, *each.sums))
    if not all(map(math.isfinite, (run.tolerance, *numbers))):  # NaN would agree with anything
        raise ValueError(f"the run {name} has a number that is not finite")
    if _size(run.inputs) > MOST_INPUT_VALUES:
        raise ValueError(f"the inputs of {name} are larger than the limit of {MOST_INPUT_VALUES} values")
    return run


def _size(inputs: Any) -> int:
    match inputs:
        case {"noise": list(shape)}:
            return abs(math.prod(map(int, shape)))
        case {"image": int(side)}:
            return 3 * side * side
        case dict():
            return sum(map(_size, inputs.values()))
    return 0
