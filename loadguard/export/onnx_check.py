"""check_onnx: run a file and its model on the same inputs, and report where they part."""

from __future__ import annotations

import os
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any

import torch

from loadguard.export.onnx_file import RUNTIME, OnnxFile, RuntimeRejects
from loadguard.export.probes import Inputs, Probes
from loadguard.export.reference import Reference
from loadguard.export.tolerance import FULL_PRECISION, HALF_PRECISION, Tolerance
from loadguard.export.trials import Trials
from loadguard.export.verdict import EXAMPLE, OnnxReport, Verdict
from loadguard.report import Finding

ARGMAX_REMEDY = (
    "onnxruntime before 1.20 has no int64 ArgMax. Cast its input to int32 and export again "
    "(loadguard.install() does so for open_clip), or upgrade onnxruntime"
)


def check_onnx(
    model: Callable[..., Any],
    path: str | os.PathLike[str],
    inputs: Mapping[str, Any],
    *,
    output_names: Sequence[str] | None = None,
    input_map: Mapping[str, str] | None = None,
    dynamic_axes: Mapping[str, Collection[int]] | None = None,
    sizes: Mapping[str, Sequence[int]] | None = None,
    atol: float | None = None,
    rtol: float | None = None,
) -> OnnxReport:
    """Compare the ONNX file at `path` with `model`, on `inputs` and on other sizes, values and masks made from them.

    `inputs` maps the file's input names to example tensors. `output_names` names the model's outputs in the order in
    which the model returns them. `input_map` maps the file's input names to the model's parameters. `dynamic_axes`,
    in the form that torch.onnx.export takes, lists the axes that must be dynamic. `sizes` gives the sizes to try for
    an axis, by its name in the file.
    """
    if not isinstance(inputs, Mapping):
        raise TypeError(f"inputs must map the file's input names to tensors, not be a {type(inputs).__name__}")
    if output_names is not None and (isinstance(output_names, str) or len(set(output_names)) < len(output_names)):
        raise ValueError(f"output_names must be a list of different names, not {output_names!r}")
    if any(size < 1 for each in (sizes or {}).values() for size in each):
        raise ValueError(f"sizes must be at least 1, not {sizes}")
    path = os.fspath(path)
    reference = Reference(model, output_names)
    try:
        file = OnnxFile(path)
    except RuntimeRejects as error:
        remedy = ARGMAX_REMEDY if "ArgMax" in str(error) else ""
        return OnnxReport([Finding("unsupported", path, f"{RUNTIME} cannot run this graph ({error})", remedy)], [], {})
    example = _example(inputs, file, reference, input_map or {})
    with reference.evaluating():
        expected = reference.bind(example, input_map or {})
        default = HALF_PRECISION if _has_half_precision(reference, example) else FULL_PRECISION
        tolerance = Tolerance(default.absolute if atol is None else atol, default.relative if rtol is None else rtol)
        probes, verdict = Probes(example, file.inputs, reference.binding), Verdict(tolerance)
        _require_known("sizes", sizes or {}, [dimension.name for dimension in probes.dimensions], "dynamic axes")
        trials = Trials(file, reference, probes, verdict)
        for name, index, size in _fixed_axes(file, dynamic_axes or {}):
            trials.explain_fixed_axis(name, index, size)
        trials.compare(EXAMPLE, example, expected)
        trials.probe(sizes or {})
    findings = [finding._replace(where=path) for finding in verdict.findings()]
    return OnnxReport(findings, [*verdict.notes, *trials.notes()], verdict.errors)


def _require_known(argument: str, given: Collection[str], known: Collection[str], what: str) -> None:
    if unknown := [name for name in given if name not in known]:
        raise ValueError(f"{argument} names {unknown}, and the file's {what} are {list(known)}")


def _example(inputs: Mapping[str, Any], file: OnnxFile, reference: Reference, input_map: Mapping[str, str]) -> Inputs:
    """The inputs in the file's order, then those that only the model takes: exporters drop what they think unused."""
    for_the_model = [name for name in inputs if name in reference.keywords or name in input_map]
    if absent := [name for name in file.inputs if name not in inputs]:
        raise ValueError(f"inputs has no example for {absent}. The file's inputs are {list(file.inputs)}")
    _require_known("inputs", inputs.keys() - for_the_model, file.inputs, "inputs")
    _require_known("input_map", input_map.keys() - inputs.keys(), file.inputs, "inputs")
    return {name: torch.as_tensor(inputs[name]).detach().cpu() for name in (*file.inputs, *inputs)}


def _has_half_precision(reference: Reference, example: Inputs) -> bool:
    tensors = (*reference.module.parameters(), *example.values())
    return any(tensor.dtype in (torch.float16, torch.bfloat16) for tensor in tensors)


def _fixed_axes(file: OnnxFile, wanted: Mapping[str, Collection[int]]) -> Iterator[tuple[str, int, int]]:
    declared = file.outputs | file.inputs
    _require_known("dynamic_axes", wanted, declared, "inputs and outputs")
    for name, indices in wanted.items():
        for index in indices:
            if not -len(declared[name]) <= index < len(declared[name]):
                raise ValueError(f"dynamic_axes names axis {index} of {name}, whose shape is {declared[name]}")
            if isinstance(size := declared[name][index], int):
                yield name, index, size
