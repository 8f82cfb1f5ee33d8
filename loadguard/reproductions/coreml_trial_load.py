"""Convert a flexible-shape program with a stand-in for Apple's loader. The real fault would exhaust the machine."""

from __future__ import annotations

import contextlib
import os
import runpy
from collections.abc import Iterator
from pathlib import Path
from unittest import mock

from loadguard.report import LoadError
from loadguard.reproductions import Wrong

# Run as sitecustomize, this takes the native module's place in every child process.
STAND_IN = """
import os, signal, sys, types

class Loader:
    maximum_supported_specification_version = staticmethod(lambda: 99)

    def __init__(self, package, compute_units, *options):
        in_child = os.getpid() != {parent}
        {on_load}

if __name__ == "sitecustomize":
    sys.modules["coremltools.libcoremlpython"] = types.ModuleType("libcoremlpython")
    sys.modules["coremltools.libcoremlpython"]._MLModelProxy = Loader
"""


@contextlib.contextmanager
def stand_in_loader(folder: Path, on_load: str) -> Iterator[None]:
    """Have every Core ML load, in this process and its children, run the one line of code `on_load`."""
    from coremltools.models import model

    source = folder / "sitecustomize.py"
    source.write_text(STAND_IN.format(parent=os.getpid(), on_load=on_load))
    with (
        mock.patch.dict(os.environ, PYTHONPATH=str(folder)),
        mock.patch.object(model, "_MLModelProxy", runpy.run_path(str(source))["Loader"]),
    ):
        yield


def reproduce(folder: Path) -> None:
    import coremltools as ct
    from coremltools.converters.mil import Builder, get_new_symbol

    program = Builder.program([Builder.TensorSpec((1, get_new_symbol()))])(lambda x: Builder.relu(x=x))
    inputs = [ct.TensorType("x", (1, ct.RangeDim(2, 77)))]
    try:
        with stand_in_loader(folder, "os.kill(os.getpid(), signal.SIGKILL) if in_child else sys.exit()"):
            ct.convert(program, inputs=inputs, convert_to="mlprogram", package_dir=str(folder / "model.mlpackage"))
    except SystemExit:
        raise Wrong("the package was loaded in the converting process, which a stand-in loader ended") from None
    except LoadError as error:
        if "SIGKILL" not in str(error):
            raise
