"""What differs between a saved fingerprint and a load."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from loadguard.cli.fingerprint import Entry, Fingerprint
from loadguard.cli.fingerprint.pairing import Pairs, pair
from loadguard.cli.fingerprint.sketch import differ_only_in_rounding
from loadguard.report import Finding


class Comparison(NamedTuple):
    differences: list[Finding]
    notes: list[Finding]  # what changed without changing the model


def compare(old: Fingerprint, new: Fingerprint) -> Comparison:
    pairs = pair(old.tensors, new.tensors)
    origins = {entry.digest: name for name, entry in old.tensors.items() if _is_displaced(name, old, new, pairs)}
    differences, notes = [], []
    for before, after in pairs.items():
        if difference := _difference(after, old.tensors[before], new.tensors[after], origins):
            differences.append(difference)
        elif before != after:
            notes.append(Finding("renamed", f"{before} -> {after}", "renamed"))
    for side, paired, kind, cause in (
        (old, set(pairs), "missing", "in the fingerprint, but not in the model"),
        (new, set(pairs.values()), "new", "in the model, but not in the fingerprint"),
    ):
        aliases = {name for names in side.ties if paired.intersection(names) for name in names}
        for name in (name for name in side.tensors if name not in paired):
            if name in aliases:
                notes.append(Finding(kind, name, f"{cause}: another name for a tensor that both have"))
            elif side.tensors[name].is_stored:
                differences.append(Finding(kind, name, cause))
            else:  # libraries add and drop cached tables freely
                notes.append(Finding(kind, name, f"{cause}: computed, so not compared"))
    differences += _tie_differences(old, new, pairs)
    return Comparison(differences, notes)


def _is_displaced(name: str, old: Fingerprint, new: Fingerprint, pairs: Pairs) -> bool:
    return name in pairs and new.tensors[pairs[name]].digest != old.tensors[name].digest


def _difference(name: str, old: Entry, new: Entry, origins: dict[str | None, str]) -> Finding | None:
    is_same_table = old.digest and old.digest == new.digest and not (old.is_stored and new.is_stored)
    if old.shape != new.shape and not is_same_table:  # a library may flatten a table that it computes
        return Finding("shape", name, f"the shape was {list(old.shape)} and is {list(new.shape)}")
    if old.dtype != new.dtype:
        remedy = "If a default has changed, name the dtype in your program and with --dtype."
        return Finding("dtype", name, f"the dtype was {old.dtype} and is {new.dtype}", remedy)
    if old.digest in (None, new.digest) or differ_only_in_rounding(old, new):
        return None
    if new.digest is None:
        return Finding("drawn", name, "had a fixed value, and is now drawn afresh on every load")
    if new.digest in origins:
        return Finding("moved", name, f"holds the values that {origins[new.digest]} had")
    return Finding("changed", name, "the values differ from the fingerprint")


def _tie_differences(old: Fingerprint, new: Fingerprint, pairs: Pairs) -> Iterator[Finding]:
    stored = {before: after for before, after in pairs.items() if old.tensors[before].is_stored}
    stored = {before: after for before, after in stored.items() if new.tensors[after].is_stored}
    before = [[stored[name] for name in names if name in stored] for names in old.ties]
    known = set(stored.values())
    after = [[name for name in names if name in known] for names in new.ties]
    for groups, others, kind, cause in (
        (before, after, "untied", "is no longer tied to"),
        (after, before, "tied", "is now tied to"),
    ):
        leader = {name: names[0] for names in others for name in names}
        for names in groups:
            for name in names[1:]:
                if leader.get(name, name) != leader.get(names[0], names[0]):
                    yield Finding(kind, name, f"{cause} {names[0]}")
