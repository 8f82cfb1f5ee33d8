"""Pins in pyproject.toml, uv.lock, poetry.lock and pylock.toml."""

from __future__ import annotations

import re
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from packaging.requirements import InvalidRequirement, Requirement

from loadguard.cli import InputError
from loadguard.cli.files import read_text
from loadguard.cli.pins.pin import FROM_SOURCE, Pin, exact_pin, holds_here, library_named, pin_on_address, pins_of

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

# How uv, Poetry and pylock.toml say that a package is built from a tree, whose version says little about its code.
_SOURCE_TREES = {"git", "vcs", "directory", "editable", "virtual", "workspace"}
_POETRY_BOUND = re.compile(r"([<>=!~^]{0,2}) ?(\d[\d.]*)")


def read_toml(path: Path) -> list[Pin]:
    text = read_text(path)
    try:
        document = tomllib.loads(text)
        if document.keys() & {"package", "packages"}:
            return list(_locked(document.get("package") or document.get("packages", []), path))
        if document.keys() & {"project", "dependency-groups", "tool", "build-system"}:
            return list(_declared(document, path, text))
    except ValueError as error:  # broken TOML, with its line, or a broken marker
        raise InputError(f"{path}: {str(error).splitlines()[0]}") from error
    except (AttributeError, KeyError, TypeError) as error:
        raise InputError(f"{path}: a table lacks a key or has a value of the wrong type: {error}") from error
    raise InputError(f"{path}: this is not a pyproject.toml, uv.lock, poetry.lock or pylock.toml")


def _locked(packages: list[dict[str, Any]], path: Path) -> Iterator[Pin]:
    for package in packages:
        if library := library_named(package["name"]):
            markers = package.get("marker") or package.get("markers") or package.get("resolution-markers") or ""
            if isinstance(markers, dict):  # Poetry's, by group. A group that has none needs the package everywhere.
                markers = [markers.get(group) for group in package.get("groups", markers)]
            applies = any(map(holds_here, _as_list(markers)))
            origin = package.get("source", {})
            if _SOURCE_TREES & {*package, *origin, origin.get("type")} or "version" not in package:
                yield Pin(library, None, FROM_SOURCE, str(path), applies)
            else:
                yield exact_pin(library, package["version"], str(path), applies)


def _declared(document: dict[str, Any], path: Path, text: str) -> Iterator[Pin]:
    project, tool = document.get("project", {}), document.get("tool", {})
    uv, poetry = tool.get("uv", {}), tool.get("poetry", {})
    for entries in (
        project.get("dependencies", []),
        *project.get("optional-dependencies", {}).values(),
        *document.get("dependency-groups", {}).values(),
        *(uv.get(f"{kind}-dependencies", []) for kind in ("dev", "constraint", "override")),
    ):
        for entry in _as_list(entries):
            if not isinstance(entry, dict):  # a table includes another group, and every group is read anyway
                yield from pins_of(_requirement(entry, path, text), str(path))
    for table in (
        uv.get("sources", {}),
        poetry.get("dependencies", {}),
        poetry.get("dev-dependencies", {}),
        *(group.get("dependencies", {}) for group in poetry.get("group", {}).values()),
    ):
        for name, choices in table.items():
            if library := library_named(name):
                for choice in _as_list(choices):
                    yield from _from_table(library, choice if isinstance(choice, dict) else {"version": choice}, path)
    yield from _from_listed_files(tool.get("setuptools", {}).get("dynamic", {}), path)


def _requirement(entry: str, path: Path, text: str) -> Requirement:
    try:
        return Requirement(entry)
    except InvalidRequirement as error:
        # The TOML parser keeps no positions. An entry that was written with escapes is not found, and gets no line.
        start = max(text.find(f'"{entry}"'), text.find(f"'{entry}'"))
        source = f"{path}:{len(text[: start + 1].splitlines())}" if start >= 0 else path
        raise InputError(f"{source}: broken requirement: {str(error).splitlines()[0]}") from error


def _from_table(library: str, table: dict[str, Any], path: Path) -> Iterator[Pin]:
    """One of Poetry's dependencies or uv's sources."""
    platform = table.get("platform") and f"sys_platform == '{table['platform']}'"
    applies = holds_here(table.get("markers") or table.get("marker")) and holds_here(platform)
    applies = applies and _is_this_python(table.get("python", "*"))
    if _SOURCE_TREES & table.keys():
        yield Pin(library, None, FROM_SOURCE, str(path), applies)
    elif address := table.get("url") or table.get("path"):
        yield pin_on_address(library, address, str(path), applies)
    elif "version" in table:
        yield exact_pin(library, table["version"].lstrip("= "), str(path), applies)


def _is_this_python(constraint: str) -> bool:
    """Whether one of Poetry's constraints, such as `^3.10` or `>=3.8 <3.10 || 3.12.*`, admits this interpreter."""
    alternatives = (_POETRY_BOUND.findall(" ".join(each.split())) for each in re.split(r"\|+", constraint))
    return any(all(_admits(*bound) for bound in bounds) for bounds in alternatives)


def _admits(operator: str, version: str) -> bool:
    asked = tuple(int(part) for part in version.split(".") if part)
    here = tuple(sys.version_info[: len(asked)])  # `<=3.11` and `3.11` include every 3.11.x
    if kept := {"^": 1, "~": min(len(asked), 2), "~=": len(asked) - 1}.get(operator):
        return here >= asked and here[:kept] == asked[:kept]
    results = {"<": here < asked, "<=": here <= asked, ">": here > asked, ">=": here >= asked, "!=": here != asked}
    return results.get(operator, here == asked)


def _from_listed_files(dynamic: dict[str, Any], path: Path) -> Iterator[Pin]:
    for table in (dynamic.get("dependencies", {}), *dynamic.get("optional-dependencies", {}).values()):
        for name in _as_list(table.get("file", [])):
            from loadguard.cli.pins.requirements_files import read_requirements

            yield from read_requirements(path.parent / name)


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]
