"""Pins in pip's requirements and constraints files."""

from __future__ import annotations

import re
import tempfile
from collections.abc import Iterator
from pathlib import Path

from packaging.requirements import InvalidRequirement, Requirement
from pip_requirements_parser import (
    IncorrectRequirementLine,
    InstallRequirement,
    InvalidRequirementLine,
    OptionLine,
    RequirementsFile,
)

from loadguard.cli import InputError
from loadguard.cli.files import read_text
from loadguard.cli.pins.pin import Pin, holds_here, library_named, pin_on_address, pins_of, release_at

MAX_INCLUDE_DEPTH = 100
MAX_LINE_LENGTH = 65536  # without hashes and repeated spaces


def read_requirements(path: Path) -> list[Pin]:
    return list(_pins_in(path, _parsed(path), (path.resolve(),), set()))


def _parsed(path: Path) -> list[object]:
    # Only a comment can hold what is not ASCII, so a stray byte does no harm.
    text = read_text(path, errors="replace")
    text = re.sub(r"--hash=\w+:\w+", "", text)  # most of a compiled file, and slow to parse
    text = "\n".join(map(_compact, text.splitlines()))
    if max(map(len, text.replace("\\\n", "").split("\n"))) > MAX_LINE_LENGTH:
        raise InputError(f"{path}: a line is longer than the limit of {MAX_LINE_LENGTH} characters")
    with tempfile.TemporaryDirectory() as folder:
        # The parser reads only files, and one without a byte order mark in the locale's encoding.
        copy = Path(folder, "requirements.txt")
        copy.write_bytes(text.encode("utf-8-sig"))
        return list(RequirementsFile.parse(str(copy), include_nested=False))  # it would follow a cycle for ever


def _compact(line: str) -> str:
    """The parser takes quadratic time on a run of spaces, also on one that is continued over many lines."""
    words = " ".join(line.split())
    if not words.strip("\\ "):
        return words[:1]
    return f" {words}" if line[0].isspace() else words


def _pins_in(path: Path, lines: list[object], chain: tuple[Path, ...], finished: set[Path]) -> Iterator[Pin]:
    for line in lines:
        if isinstance(line, InstallRequirement):
            yield from _pins_on_line(line, f"{path}:{line.line_number}")
        elif isinstance(line, OptionLine):
            for name in (*line.options.get("requirements", ()), *line.options.get("constraints", ())):
                included = path.parent / name
                if included.resolve() not in finished:
                    inner = _include(name, included, f"{path}:{line.line_number}", chain)
                    yield from _pins_in(included, inner, (*chain, included.resolve()), finished)
        elif isinstance(line, InvalidRequirementLine) and not isinstance(line, IncorrectRequirementLine):
            yield from _pins_before_options(line, f"{path}:{line.line_number}")
    finished.add(chain[-1])


def _include(name: str, path: Path, source: str, chain: tuple[Path, ...]) -> list[object]:
    if "://" in name:
        raise InputError(f"{source}: includes a URL, and check works offline. Download that file and include the copy")
    if path.resolve() in chain:
        raise InputError(f"{source}: include cycle: {' -> '.join(each.name for each in (*chain, path))}")
    if len(chain) > MAX_INCLUDE_DEPTH:
        raise InputError(f"{source}: includes are nested more than {MAX_INCLUDE_DEPTH} deep")
    try:
        return _parsed(path)
    except InputError as error:
        raise InputError(f"{source}: cannot include {error}") from error


def _pins_on_line(line: InstallRequirement, source: str) -> Iterator[Pin]:
    if line.link is None:
        yield from pins_of(line.req, source, line.marker)
    elif library := library_named(line.name or release_at(line.link.url)[0]):
        yield pin_on_address(library, line.link.url, source, holds_here(line.marker))


def _pins_before_options(line: InvalidRequirementLine, source: str) -> Iterator[Pin]:
    """pip gains options, such as --config-settings, that the parser rejects. None of them changes a version."""
    text = re.split(r"\s-", line.line, maxsplit=1)[0]
    try:
        requirement = Requirement(text)
    except InvalidRequirement as error:
        cause = line.error_message if text.startswith("-") else str(error)
        raise InputError(f"{source}: broken line {_excerpt(text)!r}: {_excerpt(cause.splitlines()[0])}") from error
    yield from pins_of(requirement, source)


def _excerpt(text: str) -> str:
    return re.sub(r"://[^/\s]*@", "://***@", text)[:120]
