"""One statement about one library's version, whatever file it came from."""

from __future__ import annotations

import functools
import itertools
import re
from collections.abc import Iterator
from typing import TYPE_CHECKING, NamedTuple

from packaging.utils import canonicalize_name, parse_sdist_filename, parse_wheel_filename
from packaging.version import InvalidVersion, Version

from loadguard.catalogue import LIBRARIES

if TYPE_CHECKING:
    from packaging.requirements import Requirement

# The address itself is never shown: it may hold a token.
FROM_SOURCE = "a URL or folder"

_LIBRARY_NAMES = {canonicalize_name(name): name for name in LIBRARIES}

_CHOICE = re.compile(r'extra [=!]= "[^"]*"|"[^"]*" (?:[=!]= extra\b|(?:not )?in (?:extras|dependency_groups))')
_MOST_CHOICES = 8


class Pin(NamedTuple):
    library: str
    version: str | None  # None: not pinned
    asked: str  # the version or range, for display
    source: str
    applies: bool = True  # False: its marker is for another platform or Python


def library_named(name: str) -> str | None:
    return _LIBRARY_NAMES.get(canonicalize_name(name))


def exact_pin(library: str, version: str, source: str, applies: bool = True) -> Pin:
    """A pin on `version`. Anything that is not one version, such as `4.57.*`, pins nothing."""
    try:
        return Pin(library, str(Version(version)), version, source, applies)
    except InvalidVersion:
        return Pin(library, None, version, source, applies)


def holds_here(marker: object) -> bool:
    """Whether an environment marker is true for this interpreter, with some choice of extras and groups."""
    if not marker:
        return True
    from packaging.markers import Marker

    text = str(Marker(str(marker)))  # in one spelling
    choices = set(map(_subject, _CHOICE.findall(text)))
    if len(choices) > _MOST_CHOICES:
        return True  # a pin too many is checked, and none is overlooked
    # Several extras can be on at once, which no environment can say. So each test of one is decided here.
    subsets = (set(on) for size in range(len(choices) + 1) for on in itertools.combinations(choices, size))
    return any(Marker(_CHOICE.sub(functools.partial(_decided, on), text)).evaluate() for on in subsets)


def _subject(test: str) -> tuple[bool, str]:
    return test.endswith("dependency_groups"), canonicalize_name(test.split('"')[1])


def _decided(on: set[tuple[bool, str]], test: re.Match[str]) -> str:
    is_negated = " != " in test[0] or " not in " in test[0]
    return 'python_version > "0"' if (_subject(test[0]) in on) != is_negated else 'python_version < "0"'


def pins_of(requirement: Requirement, source: str, marker: object = None) -> Iterator[Pin]:
    """The pin that a PEP 508 requirement makes, if it names one of our libraries."""
    library = library_named(requirement.name)
    if library is None:
        return
    applies = holds_here(marker or requirement.marker)
    exact = [each.version for each in requirement.specifier if each.operator in ("==", "===")]
    if requirement.url:
        yield pin_on_address(library, requirement.url, source, applies)
    elif exact:
        yield exact_pin(library, exact[0], source, applies)
    else:
        yield Pin(library, None, str(requirement.specifier) or "any", source, applies)


def pin_on_address(library: str, address: str, source: str, applies: bool) -> Pin:
    """A wheel or a source archive has its version in its name. A repository or a folder may hold any."""
    name, version = release_at(address)
    if version and library_named(name) == library:
        return exact_pin(library, version, source, applies)
    return Pin(library, None, FROM_SOURCE, source, applies)


def release_at(address: str) -> tuple[str, str | None]:
    """The project that a URL or path names, and its version if the file name has one."""
    from urllib.parse import unquote, urlsplit

    path = unquote(urlsplit(address).path).replace("\\", "/")
    project = re.split(r"@|/archive/|\[", path)[0]  # without a revision or extras
    filename = project.rstrip("/").rpartition("/")[2]
    try:
        name, version, *_ = (parse_wheel_filename if filename.endswith(".whl") else parse_sdist_filename)(filename)
    except ValueError:
        return filename.removesuffix(".git"), None
    return name, str(version)
