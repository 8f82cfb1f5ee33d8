"""Faults in running model code that was written for an older transformers."""

from loadguard.catalogue.schema import Patch

PATCHES: tuple[Patch, ...] = ()
