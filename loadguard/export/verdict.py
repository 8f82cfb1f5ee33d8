"""From the runs of a check to findings that name their cause."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

import numpy as np

from loadguard.export.outputs import Outputs, pair
from loadguard.export.tolerance import Tolerance, distances
from loadguard.report import Finding, Report, printable

EXAMPLE = "the example"
TRIALS_SHOWN = 4

RETRACE = (
    "The exporter kept a size, value or branch of its own example. "
    "Export with an example whose dynamic axes are all larger than 1, or with the other exporter"
)
SAME_MODEL = "Check that the file was exported from these weights, in eval mode, with its inputs named in order"
REORDER = "Give the exporter `output_names` in the order in which the model returns its outputs"


class OnnxReport(Report):
    """`notes` say what was left unchecked, and are no fault. `errors` has the largest difference of each run."""

    def __init__(self, findings: Iterable[Finding], notes: Iterable[str], errors: dict[str, float]) -> None:
        super().__init__(findings)
        self.notes = list(notes)
        self.errors = errors

    def __str__(self) -> str:
        return "\n".join([super().__str__(), *(f"note: {printable(note)}" for note in self.notes)])


def listed(trials: Iterable[str]) -> str:
    names = list(trials)
    more = f" and {len(names) - TRIALS_SHOWN} more" if len(names) > TRIALS_SHOWN else ""
    return "; ".join(names[:TRIALS_SHOWN]) + more


class Verdict:
    """Collects every run before it judges: where a file is right says as much about the cause as where it is wrong."""

    def __init__(self, tolerance: Tolerance) -> None:
        self.tolerance = tolerance
        self.pairs: dict[str, str] = {}
        self.notes: list[str] = []
        self.errors: dict[str, float] = {}
        self.failed_runs: dict[str, str] = {}
        self._findings: list[Finding] = []
        self._agreed: dict[str, list[str]] = {}
        self._faults: dict[tuple[str, str], dict[str, str]] = {}  # (kind, output) -> trial -> what was seen

    def add(self, finding: Finding) -> None:
        self._findings.append(finding)

    def compare(self, trial: str, exported: Outputs, expected: Outputs) -> None:
        if not self.errors:
            self._pair(exported, expected)
        self.errors[trial] = 0.0
        for name, counterpart in self.pairs.items():
            if name not in exported or counterpart not in expected:
                self._fault("mismatch", name, trial, "is returned by one side only")
                continue
            actual, wanted = exported[name], expected[counterpart]
            self._look_for_nan(trial, name, actual, wanted)
            if self.tolerance.agree(actual, wanted) or (wanted := self._swapped(name, actual, expected)) is not None:
                self._agreed.setdefault(name, []).append(trial)
                error = float(distances(actual, wanted).max(initial=0))
            else:
                error = self._mismatch(trial, name, actual, expected[counterpart])
            self.errors[trial] = max(self.errors[trial], error)

    def _pair(self, exported: Outputs, expected: Outputs) -> None:
        self.pairs = pair(exported, expected, self.tolerance)
        for name in exported:
            if name not in self.pairs:
                cause = f"none of the model's outputs ({', '.join(expected)}) corresponds to it"
                self.add(Finding("unmatched output", name, cause, "Check the module that was exported"))
        unnamed = [f"{name} with {other}" for name, other in self.pairs.items() if name != other]
        if unnamed and len(expected) > 1:
            self.notes.append(f"no name in common, so a swap of names could go unseen: compared {listed(unnamed)}")
        if unused := [name for name in expected if name not in self.pairs.values()]:
            self.notes.append(f"the file has no output for the model's {listed(unused)}")

    def _fault(self, kind: str, name: str, trial: str, seen: str) -> None:
        self._faults.setdefault((kind, name), {})[trial] = seen

    def _look_for_nan(self, trial: str, name: str, actual: np.ndarray, wanted: np.ndarray) -> None:
        sides = [side for side, values in (("onnxruntime", actual), ("torch", wanted)) if np.isnan(values).any()]
        if len(sides) == 2 and trial != EXAMPLE:  # the probe's own doing, such as the variance of one row
            self.notes.append(f"{name} holds NaN in torch too, with {trial}")
        elif sides:
            self._fault("nan", name, trial, f"holds NaN in {' and in '.join(sides)}")

    def _swapped(self, name: str, actual: np.ndarray, expected: Outputs) -> np.ndarray | None:
        """The other output that `name` really holds, with which it is compared from now on."""
        if actual.size == 0 or not actual.any():  # blank outputs agree by chance
            return None
        for other, values in expected.items():
            if other != self.pairs[name] and self.tolerance.agree(actual, values):
                cause = f"swapped: holds the model's {other}, not its {self.pairs[name]}"
                self.add(Finding("swapped", name, cause, REORDER))
                self.pairs[name] = other
                return values
        return None

    def _mismatch(self, trial: str, name: str, actual: np.ndarray, wanted: np.ndarray) -> float:
        if actual.shape != wanted.shape:
            self._fault("mismatch", name, trial, f"has shape {actual.shape} where torch has {wanted.shape}")
            return np.inf
        error = float(distances(actual, wanted).max())
        if np.array_equal(np.isnan(actual), np.isnan(wanted)):
            self._fault("mismatch", name, trial, f"differs from torch by {error:.2g}")
        else:
            self._faults.setdefault(("nan", name), {}).setdefault(trial, "holds NaN in other places than in torch")
        return error

    def findings(self) -> Iterator[Finding]:
        yield from self._findings
        for (kind, name), trials in self._faults.items():
            (first, seen), *others = trials.items()
            cause = f"{seen} with {first}" + (f" (also with {listed(trial for trial, _ in others)})" if others else "")
            agreed = [trial for trial in self._agreed.get(name, ()) if trial not in trials]
            if agreed:
                cause += f", but agrees with {listed(agreed)}"
            yield Finding(kind, name, cause, "" if kind == "nan" else RETRACE if agreed else SAME_MODEL)
        if self.failed_runs:
            cause = f"torch accepts this and onnxruntime fails ({next(iter(self.failed_runs.values()))})"
            yield Finding("run failed", listed(self.failed_runs), cause, RETRACE if self.errors else "")
