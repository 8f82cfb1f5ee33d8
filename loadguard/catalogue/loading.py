"""Faults in building and loading a model."""

from loadguard.catalogue.schema import Library, Patch

LIBRARIES = (
    Library("torch", "torch", "2.3.1", "2.14.1", hook="torch"),
    Library("transformers", "transformers", "4.39.1", "5.27.1"),
    Library("diffusers", "diffusers", "0.27.2", "0.44.0"),
    Library("accelerate", "accelerate", "0.29.2", "1.16.0"),
)

PATCHES: tuple[Patch, ...] = ()
