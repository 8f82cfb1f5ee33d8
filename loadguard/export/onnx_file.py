"""The exported side of a check: a file in onnxruntime."""

from __future__ import annotations

import errno
import os
from collections.abc import Mapping

import onnxruntime
import torch
from onnxruntime.capi import onnxruntime_pybind11_state as native

from loadguard.export.outputs import Outputs, flatten
from loadguard.report import Finding, LoadError

# onnxruntime has one exception class per status code, and they share no base.
RUNTIME_ERRORS = tuple(
    value for value in vars(native).values() if isinstance(value, type) and issubclass(value, Exception)
)
RUNTIME = f"onnxruntime {onnxruntime.__version__}"
FATAL_ONLY = 4  # every error is reported as a finding, so none needs to be printed as well


class RuntimeRejects(Exception):
    """onnxruntime cannot run the graph, or cannot run it on these inputs."""


class OnnxFile:
    """`inputs` and `outputs` give the declared axes: an int where fixed, a name or None where dynamic."""

    def __init__(self, path: str) -> None:
        if not os.path.isfile(path):
            raise FileNotFoundError(errno.ENOENT, "No ONNX file at this path", path)
        options = onnxruntime.SessionOptions()
        options.log_severity_level = FATAL_ONLY
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")  # torch needs the cores in between
        try:
            self._session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
        except (native.NotImplemented, native.InvalidGraph) as error:
            raise RuntimeRejects(str(error)) from error
        except RUNTIME_ERRORS as error:
            cause = f"{RUNTIME} cannot read this file as an ONNX model ({str(error).strip()})"
            remedy = (
                "Check that it is complete, that its external data is beside it, and that the runtime is new enough"
            )
            raise LoadError([Finding("unreadable", path, cause, remedy)]) from error
        self.inputs = {value.name: value.shape for value in self._session.get_inputs()}
        self.outputs = {value.name: value.shape for value in self._session.get_outputs()}

    def run(self, inputs: Mapping[str, torch.Tensor]) -> Outputs:
        feed = {name: inputs[name].contiguous().numpy() for name in self.inputs}
        try:
            values = self._session.run(None, feed)
        except RUNTIME_ERRORS as error:
            raise RuntimeRejects(str(error)) from error
        return dict(flatten(dict(zip(self.outputs, values, strict=True))))
