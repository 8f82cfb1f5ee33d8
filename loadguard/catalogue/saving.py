"""Faults in saving a model, and in offload folders."""

from loadguard.catalogue.schema import Patch

PATCHES: tuple[Patch, ...] = ()
