"""What differs between the tensors of a saved fingerprint and those of a load."""

from __future__ import annotations

import difflib
import math
from collections.abc import Hashable, Iterator, Mapping
from typing import Any

from loadguard.cli.fingerprint import Comparison, Entry, Fingerprint
from loadguard.cli.fingerprint.layout import Rearrangement, rearrangements
from loadguard.cli.fingerprint.pairing import Pairs, Tensors, component_of, pair
from loadguard.cli.fingerprint.sketch import differ_only_in_rounding
from loadguard.report import Finding


def compare(old: Fingerprint, new: Fingerprint, live: Mapping[str, Any] | None = None) -> Comparison:
    """With `live`, the values of the new tensors, those that were only fused, split or transposed are the same."""
    differences, notes = [], []
    found = list(_rearranged(old, new, live)) if live else []
    for each in found:
        cause = f"the values differ from the fingerprint, and are now part of {each.new[0]}"
        differences += [Finding("changed", name, cause) for name in each.damaged]
        notes.append(Finding("rearranged", f"{_listed(each.old)} -> {_listed(each.new)}", "fused, split or transposed"))
    old = _without(old, {name for each in found for name in each.old})
    new = _without(new, {name for each in found for name in each.new})
    pairs = pair(old.tensors, new.tensors)
    replaced = _replaced(old.tensors, new.tensors, pairs)
    cause = "is computed in place of {}, and the values differ"
    differences += [Finding("changed", after, cause.format(before)) for before, after in replaced]
    origins = {entry.digest: name for name, entry in old.tensors.items() if _is_displaced(name, old, new, pairs)}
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
            elif not any(name in names for names in replaced):  # libraries add and drop cached tables freely
                notes.append(Finding(kind, name, f"{cause}: computed, so not compared"))
    differences += _tie_differences(old, new, pairs)
    return Comparison(differences, notes)


def _rearranged(old: Fingerprint, new: Fingerprint, live: Mapping[str, Any]) -> Iterator[Rearrangement]:
    # Under its old name and shape, a tensor that holds other values has changed, even into its own transpose.
    settled = {
        before: after
        for before, after in pair(old.tensors, new.tensors).items()
        if old.tensors[before].shape == new.tensors[after].shape
        and (before == after or old.tensors[before].digest == new.tensors[after].digest)
    }
    before, after = (
        {name: entry for name, entry in side.tensors.items() if entry.is_stored and entry.digest and name not in names}
        for side, names in ((old, set(settled)), (new, set(settled.values())))
    )
    return rearrangements(before, {name: entry for name, entry in after.items() if not entry.quantiser}, live)


def _listed(names: list[str]) -> str:
    return names[0] if len(names) == 1 else f"{names[0]} and {len(names) - 1} more"


def _without(fingerprint: Fingerprint, names: set[str]) -> Fingerprint:
    return fingerprint._replace(tensors={name: each for name, each in fingerprint.tensors.items() if name not in names})


def _replaced(old: Tensors, new: Tensors, pairs: Pairs) -> list[tuple[str, str]]:
    """A computed table is gone and one of its shape has come, and either has values that the other side lacks."""

    def tables(tensors: Tensors) -> dict[Hashable, dict[str, Entry]]:
        found: dict[Hashable, dict[str, Entry]] = {}
        for name, entry in tensors.items():
            if not entry.is_stored and entry.digest and math.prod(entry.shape) > 1:
                found.setdefault((component_of(name), entry.shape, entry.dtype), {})[name] = entry
        return found

    def lacking(names: list[str], own: dict[str, Entry], other: dict[str, Entry]) -> list[str]:
        values = {entry.digest: entry for entry in other.values()}
        unmatched = (name for name in names if own[name].digest not in values)
        return [name for name in unmatched if not any(differ_only_in_rounding(own[name], e) for e in values.values())]

    replaced, paired, now = [], set(pairs.values()), tables(new)
    for form, before in tables(old).items():
        after = now.get(form, {})
        gone, come = [name for name in before if name not in pairs], [name for name in after if name not in paired]
        if gone and come:
            lost, novel = lacking(gone, before, after), lacking(come, after, before)
            for name in novel or (come[:1] if lost else []):
                replaced.append((difflib.get_close_matches(name, lost or gone, 1, 0)[0], name))
    return replaced


def _is_displaced(name: str, old: Fingerprint, new: Fingerprint, pairs: Pairs) -> bool:
    return name in pairs and new.tensors[pairs[name]].digest != old.tensors[name].digest


def _difference(name: str, old: Entry, new: Entry, origins: dict[str | None, str]) -> Finding | None:
    is_same_table = old.digest and old.digest == new.digest and not (old.is_stored and new.is_stored)
    if old.shape != new.shape and not is_same_table:  # a library may flatten a table that it computes
        return Finding("shape", name, f"the shape was {list(old.shape)} and is {list(new.shape)}")
    if old.dtype != new.dtype:
        remedy = "If a default has changed, name the dtype in your program and with --dtype."
        return Finding("dtype", name, f"the dtype was {old.dtype} and is {new.dtype}", remedy)
    if old.quantiser and old.quantiser != new.quantiser:
        return Finding("changed", name, "its quantiser's scales differ from the fingerprint")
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
