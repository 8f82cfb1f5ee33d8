"""`loadguard check`: what the catalogue knows about a set of versions."""

from __future__ import annotations

import argparse
import itertools
from pathlib import Path
from typing import TYPE_CHECKING, Any

import loadguard
from loadguard.catalogue import LIBRARIES, PATCHES, Patch, library_of, within
from loadguard.cli.output import counted, show, show_json, show_table

if TYPE_CHECKING:
    from loadguard.cli.pins import Pin

HELP = "list the known faults of the installed or pinned versions"
DESCRIPTION = """List the known faults of the installed versions, or of those that the files pin, and the patch for
each. Exits with 1 if a version is untested or not pinned, or if no patch covers a fault. Imports no torch."""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "files",
        nargs="*",
        type=Path,
        metavar="FILE",
        help="requirements or constraints files, pyproject.toml, uv.lock, poetry.lock or pylock.toml, "
        "read together as one environment (default: what is installed)",
    )
    parser.add_argument(
        "--fail-on-fault", action="store_true", help="fail on any known fault, for programs that do not call install()"
    )
    parser.add_argument("--allow-unpinned", action="store_true", help="report a range or a git URL, but do not fail")


def main(arguments: argparse.Namespace) -> int:
    from loadguard.cli import pins

    found = [pin for path in arguments.files for pin in pins.read(path)] if arguments.files else pins.installed()
    decisive = _decisive(_relevant(found))
    libraries = [_library_row(pin) for pin in decisive]
    faults = _fault_rows(decisive)
    problems = _problems(libraries, faults, arguments)
    if arguments.json:
        show_json({"ok": not problems, "libraries": libraries, "faults": faults, "problems": problems})
    else:
        _show(libraries, faults, problems)
    return 1 if problems else 0


def _relevant(pins: list[Pin]) -> list[Pin]:
    """Without the libraries that no fault here can involve: numpy's version matters only beside coremltools."""
    named = {pin.library for pin in pins}
    involved = set()
    for patch in PATCHES.values():
        if named & patch.affected.keys():
            involved |= {*patch.affected, *(patch.only_with or {})}
            involved |= {library_of(target.module).name for target in patch.targets}
    return [pin for pin in pins if pin.library in involved]


def _decisive(pins: list[Pin]) -> list[Pin]:
    """The pins without repeats, and without the ranges that an exact pin narrows. A URL wins over any version."""
    from loadguard.cli.pins.pin import FROM_SOURCE

    pinned = {pin.library for pin in pins if pin.version and pin.applies}
    kept: dict[tuple[str, str, bool], Pin] = {}
    for pin in pins:
        if pin.version or pin.asked == FROM_SOURCE or pin.library not in pinned:
            kept.setdefault((pin.library, pin.version or pin.asked, pin.applies), pin)
    return sorted(kept.values(), key=lambda pin: list(LIBRARIES).index(pin.library))


def _library_row(pin: Pin) -> dict[str, Any]:
    library = LIBRARIES[pin.library]
    if not pin.applies:
        status = "other platform"
    elif pin.version is None:
        status = "not pinned"
    else:
        status = "tested" if library.is_tested(pin.version) else "untested"
    return {
        "name": pin.library,
        "version": pin.version,
        "asked": pin.asked,
        "status": status,
        "tested": [library.oldest, library.newest],
        "source": pin.source,
    }


def _fault_rows(pins: list[Pin]) -> list[dict[str, Any]]:
    versions: dict[str, list[str]] = {}
    for pin in pins:
        if pin.version and pin.applies:
            versions.setdefault(pin.library, []).append(pin.version)
    skipped = _skipped()
    rows = []
    for patch in PATCHES.values():
        # Extras and groups may pin a library twice, and then every combination can be installed.
        names = [name for name in versions if name in {**patch.affected, **(patch.only_with or {})}]
        stacks = map(dict, itertools.product(*([(name, each) for each in versions[name]] for name in names)))
        if affected := [stack for stack in stacks if patch.affects(stack)]:
            covered = all(_is_covered(patch, stack, skipped) for stack in affected)
            rows.append({"patch": patch.id, "fault": patch.fault, "covered": covered})
    return rows


def _skipped() -> set[str]:
    """The patches that LOADGUARD_SKIP switches off, as the installer reads it."""
    loadguard.install()
    skipped = {patch_id for patch_id, state in loadguard.status().items() if state == "skipped"}
    loadguard.uninstall()
    return skipped


def _is_covered(patch: Patch, stack: dict[str, str], skipped: set[str]) -> bool:
    gates = [(stack.get(library_of(target.module).name), target.versions) for target in patch.targets]
    has_target = any(version is None or within(version, specifiers) for version, specifiers in gates)
    return has_target and skipped.isdisjoint((patch.id, *patch.needs))


def _problems(libraries: list[dict[str, Any]], faults: list[dict[str, Any]], options: argparse.Namespace) -> list[str]:
    problems = []
    for row in (row for row in libraries if LIBRARIES[row["name"]].is_checked):
        if row["status"] == "untested":
            problems.append(
                f"{row['name']} {row['version']} is outside the tested range. `loadguard probe` tries the patches on it"
            )
        elif row["status"] == "not pinned" and not options.allow_unpinned:
            problems.append(
                f"{row['name']} is not pinned, so its faults are unknown. Pin it with ==, or check the lock file"
            )
    if uncovered := [row["patch"] for row in faults if not row["covered"]]:
        problems.append(f"no patch is on for {', '.join(uncovered)}. Is it named in LOADGUARD_SKIP?")
    if faults and options.fail_on_fault:
        problems.append(f"{counted(len(faults), 'known fault')}, and --fail-on-fault is set")
    return problems


def _show(libraries: list[dict[str, Any]], faults: list[dict[str, Any]], problems: list[str]) -> None:
    if not libraries:
        show("ok: found no library that loadguard patches")
        return
    show_table(
        ("LIBRARY", "VERSION", "STATUS", "TESTED", "SOURCE"),
        ((row["name"], row["asked"], row["status"], " to ".join(row["tested"]), row["source"]) for row in libraries),
    )
    if faults:
        show_table(
            ("PATCH", "COVERED", "FAULT"),
            ((row["patch"], "yes" if row["covered"] else "NO", row["fault"]) for row in faults),
        )
    if problems:
        show(*(f"failed: {problem}" for problem in problems))
    elif faults:
        show(f"ok: {counted(len(faults), 'known fault')}, covered once the program calls loadguard.install()")
    else:
        show("ok: no known fault")
