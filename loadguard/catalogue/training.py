"""Faults in training a loaded model."""

from loadguard.catalogue.schema import Patch

PATCHES: tuple[Patch, ...] = ()
