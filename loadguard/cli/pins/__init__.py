"""Which versions of the catalogue's libraries an environment has, or a file asks for."""

from __future__ import annotations

from importlib import metadata
from pathlib import Path

from loadguard.catalogue import LIBRARIES
from loadguard.cli.pins.pin import Pin, exact_pin

__all__ = ["Pin", "installed", "read"]


def installed() -> list[Pin]:
    pins = []
    for name in LIBRARIES:
        try:
            pins.append(exact_pin(name, metadata.version(name), "installed"))
        except metadata.PackageNotFoundError:
            continue
    return pins


def read(path: Path) -> list[Pin]:
    # Each parser is imported only for its own files, since importing is most of what `check` costs.
    name = path.name.lower()
    if name.endswith((".toml", ".lock")) and not (name.endswith(".lock") and "requirements" in name):
        from loadguard.cli.pins.toml_files import read_toml

        return read_toml(path)
    from loadguard.cli.pins.requirements_files import read_requirements

    return read_requirements(path)
