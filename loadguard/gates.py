"""What the running code asks of the installer and the catalogue: which patches are on, and which versions it meets."""

from __future__ import annotations

import functools
import sys

from loadguard.catalogue import LIBRARIES, Gate, within

patches_on: set[str] = set()  # kept up to date by the installer
is_on = patches_on.__contains__

_within = functools.cache(within)


def version_of(library: str) -> str:
    """The version of the code that is running. Metadata is for a package that is not yet far enough to say."""
    if running := getattr(sys.modules.get(LIBRARIES[library].package), "__version__", None):
        return str(running)
    from importlib.metadata import version

    return version(library)


def holds(gate: Gate) -> bool:
    return _within(version_of(gate.library), gate.versions)


def takes_shortcuts(library: str) -> bool:
    """Whether the library, and the torch under it, are versions that the shortcuts were tested on."""
    return all(_within(version_of(name), LIBRARIES[name].tested) for name in {"torch", library})
