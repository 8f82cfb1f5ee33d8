"""Faults in exporting a loaded model."""

from loadguard.catalogue.schema import Library, Patch

LIBRARIES: tuple[Library, ...] = ()

PATCHES: tuple[Patch, ...] = ()
