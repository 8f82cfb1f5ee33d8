"""Which patches are on: selection, import hooks, version gates and status."""

from __future__ import annotations

import importlib
import os
import sys
import warnings
from collections.abc import Iterable
from types import ModuleType
from typing import Any

import wrapt

from loadguard import gates
from loadguard.catalogue import PATCHES, Patch, Target, library_of, within
from loadguard.report import Finding, LoadError
from loadguard.wrapping import ShapeError, Wrap, WrapEach, resolve


class Status(str):
    """pending, active, not needed, skipped, failed or displaced. `detail` gives the reason where there is one."""

    detail = ""


class _Selected:
    """A patch that the user wants, and what has become of each of its targets."""

    def __init__(self, patch: Patch) -> None:
        self.patch = patch
        self.wraps: dict[Target, Wrap | None] = {}  # None: looked at, and not needed
        self.failure = ""


_selected: dict[str, _Selected] = {}
_lacking: dict[str, str] = {}  # wanted patches that are left out, each with the skipped one that it builds on
_wraps: dict[tuple[str, str], Any] = {}  # each function is wrapped once, however many patches it serves
_hooked: set[str] = set()  # wrapt cannot unregister a hook, so each is registered once and consults _selected
_warned: set[str] = set()
_strict = False


def install(
    *, only: Iterable[str] | str | None = None, skip: Iterable[str] | str | None = None, strict: bool = False
) -> None:
    """Guard every load in this process, whether the libraries are imported before or after.

    `only` and `skip` take patch ids, and `LOADGUARD_SKIP` adds to `skip`. `only` brings along the patches that the
    named ones build on, and `skip` takes along those that build on them. The latest call decides.
    A patch that does not fit its library warns once, or raises `LoadError` when `strict`.
    """
    global _strict
    wanted = set(PATCHES) if only is None else _with_needs(_patch_ids(only))
    wanted -= _patch_ids(skip or ()) | _patch_ids(os.environ.get("LOADGUARD_SKIP", ""))
    lacking = {patch_id: min(absent) for patch_id in wanted if (absent := _with_needs({patch_id}) - wanted)}
    if wanted - lacking.keys() != set(_selected):
        uninstall()
    _lacking.clear()
    _lacking.update(lacking)
    for patch in PATCHES.values():
        if patch.id in wanted and patch.id not in lacking:
            _selected.setdefault(patch.id, _Selected(patch))
    hooks = dict.fromkeys(_hook_of(target) for entry in _selected.values() for target in entry.patch.targets)
    for hook in hooks:
        if hook in sys.modules:
            importlib.import_module(hook)  # waits for a thread that is still importing it
            _apply(hook)
        elif hook not in _hooked:
            _hooked.add(hook)
            wrapt.register_post_import_hook(_on_import, hook)
    _strict = strict
    _report_failures()


def uninstall() -> None:
    """Put the libraries' own functions back."""
    _selected.clear()
    _lacking.clear()
    _settle()
    if (data_writes := sys.modules.get("loadguard.core.recording.data_writes")) is not None:
        data_writes.stop()


def status() -> dict[str, Status]:
    """The state of every patch, by id."""
    return {patch_id: _status_of(patch_id) for patch_id in PATCHES}


def _patch_ids(given: Iterable[str] | str) -> set[str]:
    names = {name.strip().lower() for name in (given.split(",") if isinstance(given, str) else given)} - {""}
    if unknown := sorted(names - {"all", *PATCHES}):
        raise ValueError(f"unknown patch id {', '.join(map(repr, unknown))}. Known ids: {', '.join(PATCHES)}")
    return set(PATCHES) if "all" in names else names


def _with_needs(ids: set[str]) -> set[str]:
    return ids.union(*(_with_needs(set(PATCHES[patch_id].needs)) for patch_id in ids))


def _hook_of(target: Target) -> str:
    return target.after or library_of(target.module).hook or target.module


def _on_import(module: ModuleType) -> None:
    _hooked.discard(module.__name__)
    failed_before = _failures()
    _apply(module.__name__)
    if _failures() != failed_before:
        _report_failures()


def _apply(hook: str) -> None:
    due = [(e, target) for e in _selected.values() for target in e.patch.targets if _hook_of(target) == hook]
    for entry, target in due:
        if entry.failure or target in entry.wraps:
            continue
        entry.wraps[target] = None
        try:
            entry.wraps[target] = _wrap(entry.patch, target)
        except (ShapeError, ImportError, AttributeError, ValueError) as error:
            entry.failure = str(error)  # ValueError is a version that cannot be parsed
    _settle()


def _settle() -> None:
    """Half a patch could do harm. Take off the wrappers that only failed patches use, and say which are on."""
    for entry in _selected.values():
        if failed := [need for need in sorted(_with_needs(set(entry.patch.needs))) if _selected[need].failure]:
            entry.failure = entry.failure or f"it builds on {failed[0]}, which has failed"
    working = [entry for entry in _selected.values() if not entry.failure]
    gates.patches_on.intersection_update(entry.patch.id for entry in working)
    gates.patches_on.update(entry.patch.id for entry in working if any(entry.wraps.values()))
    used = {wrap for entry in working for wrap in entry.wraps.values()}
    for key in [key for key, wrap in reversed(_wraps.items()) if wrap not in used]:
        _wraps.pop(key).remove()


def _is_gated_on(patch: Patch, target: Target) -> bool:
    library, owner = library_of(target.after or target.module).name, library_of(target.module).name
    asked = [(library, patch.affected.get(library, "")), (owner, target.versions), *(patch.only_with or {}).items()]
    return all(within(gates.version_of(name), versions) for name, versions in asked if versions)


def _wrap(patch: Patch, target: Target) -> Wrap | None:
    if not _is_gated_on(patch, target):
        return None
    if target.shortcut and not gates.takes_shortcuts(library_of(target.module).name):
        return None
    key = target.module, target.path
    try:
        if target.is_temporary or key in _wraps:
            if not (target.added or "*" in target.path):
                resolve(target)
        else:
            if target.imports_torch and not target.custom:
                importlib.import_module("torch")  # or the wrapper's import would fire torch's hook halfway through it
            module, _, name = target.wrapper.partition(":")
            wrapper = getattr(importlib.import_module(f"loadguard.patches.{module}"), name)
            _wraps[key] = wrapper() if target.custom else (WrapEach if "*" in target.path else Wrap)(target, wrapper)
    except ShapeError:
        if target.optional or target.shortcut:
            return None
        raise
    return None if target.is_temporary else _wraps[key]


def _failures() -> dict[str, str]:
    return {patch_id: entry.failure for patch_id, entry in _selected.items() if entry.failure}


def _report_failures() -> None:
    remedy = "Loads are not guarded against this fault. Use a tested version, or name the patch in LOADGUARD_SKIP."
    findings = [
        Finding("patch failed", patch_id, f"the patch does not fit: {failure}", remedy, "loadguard")
        for patch_id, failure in _failures().items()
        if _strict or patch_id not in _warned
    ]
    if findings and _strict:
        raise LoadError(findings)
    if findings:
        _warned.update(finding.name for finding in findings)
        warnings.warn(str(LoadError(findings)), RuntimeWarning, stacklevel=3)


def _status_of(patch_id: str) -> Status:
    entry = _selected.get(patch_id)
    if entry is None:
        return _with_detail("skipped", patch_id in _lacking and f"it builds on {_lacking[patch_id]}, which is skipped")
    if entry.failure:
        return _with_detail("failed", entry.failure)
    if not any(entry.wraps.values()):
        waiting = (target for target in entry.patch.targets if target not in entry.wraps)
        return Status("pending" if any(_may_be_needed(entry.patch, target) for target in waiting) else "not needed")
    wraps = [pair for need in sorted(_with_needs({patch_id})) for pair in _selected[need].wraps.items()]
    gone = {f"{t.module}.{t.path}": None for t, wrap in wraps if wrap and not t.shortcut and not wrap.is_in_place()}
    return _with_detail("displaced", f"something replaced {', '.join(gone)}") if gone else Status("active")


def _with_detail(name: str, detail: str | bool) -> Status:
    state = Status(name)
    state.detail = str(detail or "")
    return state


def _may_be_needed(patch: Patch, target: Target) -> bool:
    return library_of(target.after or target.module).package not in sys.modules or _is_gated_on(patch, target)
