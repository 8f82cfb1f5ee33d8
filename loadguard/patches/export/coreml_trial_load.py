"""Apple's loader can allocate until it is killed on a flexible-shape mlprogram, so a child process goes first."""

from __future__ import annotations

import inspect
import os
import signal
import subprocess
import sys
import tempfile
from collections.abc import Callable
from typing import Any

from loadguard.report import Finding, LoadError

CHILD = """
import sys
package, compute_units, *sys.path[:] = sys.argv[1:]
import coremltools
coremltools.models.MLModel(package, compute_units=coremltools.ComputeUnit[compute_units])
"""

WORKAROUNDS = (
    "The converted package is kept at this path. Convert with a fixed input shape, or with convert_to='neuralnetwork'"
)


def convert(wrapped: Callable[..., Any], instance: None, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    # Not at the top: this module is imported while coremltools is still importing itself.
    from coremltools.models.model import _MLModelProxy

    if not _MLModelProxy:
        return wrapped(*args, **kwargs)
    call = inspect.signature(wrapped).bind(*args, **kwargs)
    if call.arguments.get("skip_model_load") or not _makes_mlprogram(call.arguments):
        return wrapped(*args, **kwargs)
    # Only the result says whether shapes are flexible: a torch.export program brings its own, with no `inputs`.
    call.arguments["skip_model_load"] = True
    model = wrapped(*call.args, **call.kwargs)
    if any(map(_is_flexible, model.get_spec().description.input)):
        _load_in_child(model)
    model.__proxy__, _, model._framework_error = model._get_proxy_and_spec(model.package_path, model.compute_unit)
    return model


def _makes_mlprogram(arguments: dict[str, Any]) -> bool:
    from coremltools import target

    if arguments.get("convert_to") is not None:
        return bool(arguments["convert_to"] == "mlprogram")
    oldest_system = arguments.get("minimum_deployment_target")
    return not (isinstance(oldest_system, target) and oldest_system < target.iOS15)


def _is_flexible(feature: Any) -> bool:
    array, image = feature.type.multiArrayType, feature.type.imageType
    return bool(array.WhichOneof("ShapeFlexibility") or image.WhichOneof("SizeFlexibility"))


def _load_in_child(model: Any) -> None:
    command = [sys.executable, "-c", CHILD, model.package_path, model.compute_unit.name, *map(str, sys.path)]
    child = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True, errors="replace")
    if child.returncode == 0:
        return
    kept = model.package_path
    if model.is_temp_package:  # coremltools deletes these at exit
        kept = os.path.join(tempfile.mkdtemp(prefix="loadguard-"), "model.mlpackage")
        model.save(kept)
    cause = f"a trial load of this flexible-shape mlprogram in a child process {_ending(child)}"
    raise LoadError([Finding("load died", kept, cause, WORKAROUNDS, "coremltools.convert")])


def _ending(child: subprocess.CompletedProcess[str]) -> str:
    if child.returncode < 0:
        names = {member.value: member.name for member in signal.Signals}
        return f"was killed by signal {-child.returncode} ({names.get(-child.returncode, 'unnamed')})"
    last_line = child.stderr.strip().rpartition("\n")[2]
    return f"exited with status {child.returncode} ({last_line or 'no message'})"
