"""Every patch as data: the one source for the gates, `check`, `probe` and the table in the docs. Imports no torch."""

from __future__ import annotations

from loadguard.catalogue import adapters, export, legacy, loading, saving, training
from loadguard.catalogue.schema import Gate, Library, Patch, Target, within

__all__ = ["LIBRARIES", "PATCHES", "Gate", "Library", "Patch", "Target", "library_of", "within"]

LIBRARIES = {library.name: library for library in (*loading.LIBRARIES, *training.LIBRARIES, *export.LIBRARIES)}
PATCHES = {
    patch.id: patch for topic in (loading, adapters, legacy, saving, training, export) for patch in topic.PATCHES
}


def library_of(module: str) -> Library:
    return next(library for library in LIBRARIES.values() if f"{module}.".startswith(f"{library.package}."))
