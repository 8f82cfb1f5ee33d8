"""Which patches are on: selection, import hooks, version gates and status."""

from __future__ import annotations

import importlib
import os
import sys
import warnings
from collections.abc import Iterable
from types import ModuleType

import wrapt

from loadguard.catalogue import LIBRARIES, PATCHES, Patch, Target, library_of, within
from loadguard.report import Finding, LoadError
from loadguard.wrapping import ShapeError, Wrap


class Status(str):
    """pending, active, not needed, skipped, failed or displaced. `detail` gives the reason for the last two."""

    detail = ""


class _Selected:
    """A patch that the user wants, and what has become of each of its targets."""

    def __init__(self, patch: Patch) -> None:
        self.patch = patch
        self.wraps: dict[Target, Wrap | None] = {}  # None: looked at, and not needed
        self.failure = ""

    def remove(self) -> None:
        for wrap in reversed(self.wraps.values()):
            if wrap is not None:
                wrap.remove()
        self.wraps = dict.fromkeys(self.wraps)


_selected: dict[str, _Selected] = {}
_hooked: set[str] = set()  # wrapt cannot unregister a hook, so each is registered once and consults _selected
_warned: set[str] = set()
_strict = False


def install(
    *, only: Iterable[str] | str | None = None, skip: Iterable[str] | str | None = None, strict: bool = False
) -> None:
    """Guard every load in this process, whether the libraries are imported before or after.

    `only` and `skip` take patch ids, and `LOADGUARD_SKIP` adds to `skip`. `only` brings along the patches that the
    named ones build on. The latest call decides. A patch that does not fit its library warns once, or raises
    `LoadError` when `strict`.
    """
    global _strict
    wanted = set(PATCHES) if only is None else _with_needs(_patch_ids(only))
    wanted -= _patch_ids(skip or ()) | _patch_ids(os.environ.get("LOADGUARD_SKIP", ""))
    if wanted != set(_selected):
        uninstall()  # wrappers that share a target must nest in the catalogue's order
    for patch in PATCHES.values():
        if patch.id in wanted:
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
    while _selected:
        _selected.popitem()[1].remove()


def status() -> dict[str, Status]:
    """The state of every patch, by id."""
    return {patch_id: _status_of(_selected.get(patch_id)) for patch_id in PATCHES}


def _patch_ids(given: Iterable[str] | str) -> set[str]:
    names = {name.strip().lower() for name in (given.split(",") if isinstance(given, str) else given)} - {""}
    if unknown := sorted(names - {"all", *PATCHES}):
        raise ValueError(f"unknown patch id {', '.join(map(repr, unknown))}. Known ids: {', '.join(PATCHES)}")
    return set(PATCHES) if "all" in names else names


def _with_needs(ids: set[str]) -> set[str]:
    return ids.union(*(_with_needs(set(PATCHES[patch_id].needs)) for patch_id in ids))


def _hook_of(target: Target) -> str:
    return library_of(target.module).hook or target.module


def _on_import(module: ModuleType) -> None:
    _hooked.discard(module.__name__)
    failed_before = _failures()
    _apply(module.__name__)
    if _failures() != failed_before:
        _report_failures()


def _apply(hook: str) -> None:
    for entry in list(_selected.values()):
        for target in entry.patch.targets:
            if entry.failure or target in entry.wraps or _hook_of(target) != hook:
                continue
            entry.wraps[target] = None
            try:
                entry.wraps[target] = _wrap(entry.patch, target)
            except (ShapeError, ImportError, AttributeError, ValueError) as error:
                # Half a patch could do harm. ValueError is a version that cannot be parsed.
                entry.remove()
                entry.failure = str(error)


def _is_gated_on(patch: Patch, target: Target) -> bool:
    library = library_of(target.module).name
    gates = [(library, patch.affected.get(library, "")), (library, target.versions), *(patch.only_with or {}).items()]
    return all(within(_version(name), specifiers) for name, specifiers in gates if specifiers)


def _wrap(patch: Patch, target: Target) -> Wrap | None:
    if not _is_gated_on(patch, target):
        return None
    wrapper = getattr(importlib.import_module(f"loadguard.patches.{patch.stem}"), target.wrapper)
    try:
        return Wrap(target, wrapper)
    except ShapeError:
        if target.optional:
            return None
        raise


def _version(name: str) -> str:
    """The version of the code that is running. Metadata is for a package that is not yet far enough to say."""
    from importlib.metadata import version

    module = sys.modules.get(LIBRARIES[name].package)
    return str(getattr(module, "__version__", None) or version(name))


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


def _status_of(entry: _Selected | None) -> Status:
    if entry is None:
        return Status("skipped")
    wraps = {target: wrap for target, wrap in entry.wraps.items() if wrap is not None}
    displaced = [f"{target.module}.{target.path}" for target, wrap in wraps.items() if not wrap.is_in_place()]
    if entry.failure or displaced:
        state = Status("failed" if entry.failure else "displaced")
        state.detail = entry.failure or f"something replaced {', '.join(displaced)}"
        return state
    if wraps:
        return Status("active")
    waiting = any(_may_be_needed(entry.patch, target) for target in entry.patch.targets if target not in entry.wraps)
    return Status("pending" if waiting else "not needed")


def _may_be_needed(patch: Patch, target: Target) -> bool:
    return library_of(target.module).package not in sys.modules or _is_gated_on(patch, target)
