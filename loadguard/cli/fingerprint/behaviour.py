"""What differs between the runs and settings of two fingerprints."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator
from typing import Any

from loadguard.cli.fingerprint import CONFIG_FILE, Comparison, Fingerprint, Run
from loadguard.cli.fingerprint.pairing import Pairs
from loadguard.cli.fingerprint.sketch import distance
from loadguard.report import Finding

_ABSENT: Any = object()
_TRAINING_ONLY = re.compile(r"drop|initializer|(^|_)init(_|$)|(^|_)loss(_|$)|checkpointing|^mask_(time|feature)_")


def compare_runs(old: Fingerprint, new: Fingerprint, pairs: Pairs) -> Comparison:
    """A run that is not in `new` has been reported by whoever tried it."""
    comparison = Comparison([], [])
    for name, after in new.runs.items():
        if (before := old.runs.get(name)) is None:
            if after.outputs:
                comparison.notes.append(Finding("new", name, "is not in the fingerprint, so it is not compared"))
        elif moves := list(_moves(before, after)):
            module = _first_to_part(before, after, _module_pairs(pairs))
            where = f"They first part at {module}." if module else ""
            comparison.differences.append(Finding("output", name, f"the outputs differ: {'; '.join(moves)}", where))
    return comparison


def _moves(old: Run, new: Run) -> Iterator[str]:
    # Libraries add and drop side outputs, and turn tuples into named fields.
    shared = {name: name for name in old.outputs if name in new.outputs}
    for name, now in (shared or dict(zip(old.outputs, new.outputs, strict=False))).items():
        before, after = old.outputs[name], new.outputs[now]
        if before.shape != after.shape:
            yield f"{name} had the shape {list(before.shape)} and has {list(after.shape)}"
        elif (move := distance(before, after)) > old.tolerance:
            yield f"{name} by {move:.2g} of its norm (tolerance {old.tolerance:g})"


def _module_pairs(pairs: Pairs) -> Pairs:
    """A module is renamed as the tensors in it are."""
    modules: Pairs = {}
    for before, after in pairs.items():
        while "." in before and "." in after:
            before, after = before.rpartition(".")[0], after.rpartition(".")[0]
            modules.setdefault(before, after)
    return modules


def _first_to_part(old: Run, new: Run, renamed: Pairs) -> str | None:
    agrees = {}
    for name, before in old.modules.items():
        now = name if name in new.modules else renamed.get(name, name)
        if (after := new.modules.get(now)) and after.shape == before.shape:
            agrees[now] = distance(before, after) <= old.tolerance
    for name in (name for name in new.modules if agrees.get(name) is False):
        # Inside a module that gives the same, a part only hands its result over in another form.
        if not any(agrees.get(name[: dot.start()]) for dot in re.finditer(r"[./]", name)):
            return name
    return None


def compare_settings(old: Fingerprint, new: Fingerprint, *, explains: bool) -> Comparison:
    """With `explains`, also list the settings that only one side has, which libraries add and drop freely."""
    comparison = Comparison([], [])
    is_same_library = all(old.versions.get(name) == new.versions.get(name) for name in ("transformers", "diffusers"))
    is_same_file = CONFIG_FILE in old.settings and old.settings[CONFIG_FILE] == new.settings.get(CONFIG_FILE)
    for group, before in old.settings.items():
        kind = group.rpartition("/")[2]
        if group not in new.settings:
            if kind != CONFIG_FILE:
                comparison.differences.append(Finding("setting", group, "in the fingerprint, but not in the model"))
            continue
        for name, was, now in _changes(group, before, new.settings[group]) if kind != CONFIG_FILE else ():
            finding = Finding("setting", name, f"was {_shown(was)} and is {_shown(now)}")
            key = name.rpartition(".")[2]
            # Each release spells a configuration and a vocabulary in its own way. Then the outputs decide.
            is_respelt = not is_same_library and (
                key == "vocabulary" or (kind == "config" and (is_same_file or None in (was, now)))
            )
            if _ABSENT in (was, now):
                if (explains or is_same_library) and (now if was is _ABSENT else was):
                    comparison.notes.append(finding)
            elif is_respelt or _TRAINING_ONLY.search(key):
                comparison.notes.append(finding)
            else:
                comparison.differences.append(finding)
    return comparison


def _changes(name: str, old: Any, new: Any) -> Iterator[tuple[str, Any, Any]]:
    if isinstance(old, dict) and isinstance(new, dict):
        for key in {**old, **new}:
            yield from _changes(f"{name}.{key}", old.get(key, _ABSENT), new.get(key, _ABSENT))
    elif old != new and not all(value is None or value is False for value in (old, new)):
        yield name, old, new


def _shown(value: Any) -> str:
    return "not there" if value is _ABSENT else json.dumps(value)
