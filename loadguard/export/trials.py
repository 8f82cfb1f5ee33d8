"""Which inputs a check tries, and what it concludes when one side rejects them."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence

from loadguard.export.onnx_file import OnnxFile, RuntimeRejects
from loadguard.export.outputs import Outputs
from loadguard.export.probes import Dimension, Inputs, Probes
from loadguard.export.reference import Reference, TorchRejects
from loadguard.export.verdict import EXAMPLE, Verdict, listed
from loadguard.report import Finding


def _why_fixed(accepted_by_torch: Sequence[int]) -> str:
    # A size of 1 proves nothing: it is accepted wherever it broadcasts.
    if size := next((size for size in accepted_by_torch if size > 1), None):
        return f"torch accepts size {size}. Export with the axis marked dynamic, and larger than 1 in the example"
    return "torch rejects other sizes too, so keep this axis fixed"


class Trials:
    def __init__(self, file: OnnxFile, reference: Reference, probes: Probes, verdict: Verdict) -> None:
        self.file, self.reference, self.probes, self.verdict = file, reference, probes, verdict
        self._accepted: set[str] = set()
        self._rejected: dict[str, str] = {}
        self._stuck: dict[Dimension, list[str]] = {}  # with the failed runs that its finding accounts for

    def compare(self, trial: str, inputs: Inputs, expected: Outputs) -> None:
        try:
            self.verdict.compare(trial, self.file.run(inputs), expected)
        except RuntimeRejects as error:
            self.verdict.failed_runs[trial] = " ".join(str(error).split())

    def probe(self, chosen_sizes: Mapping[str, Sequence[int]]) -> None:
        self._attempt("other values", self.probes.rearranged())
        largest = {}
        for dimension in self.probes.dimensions:
            size = self._probe_sizes(dimension, chosen_sizes.get(dimension.name, dimension.other_sizes()))
            if size > 1:
                largest[dimension] = size
        rigid = [each for each in self.probes.dimensions if each not in largest and each not in self._stuck]
        if len(rigid) > 1:
            self._attempt_sizes({each: 2 * each.size for each in rigid})  # such as the sides of a square image
        if largest:
            self._attempt_sizes(largest)
        if self.probes.masks:
            self._attempt_sizes({}, padded=True)
            self._attempt_sizes(largest, padded=True)
        for trial in set().union(*self._stuck.values()):
            del self.verdict.failed_runs[trial]

    def _probe_sizes(self, dimension: Dimension, sizes: Sequence[int]) -> int:
        """Try one dimension, and return the largest size at which both sides run, or 0."""
        companions = self.probes.companions(dimension)
        trials = {size: self._attempt_sizes(dict.fromkeys(companions, size)) for size in sorted(sizes)}
        accepted = [size for size, trial in trials.items() if trial in self._accepted]
        working = [size for size in accepted if trials[size] in self.verdict.errors]
        if accepted and not working and EXAMPLE in self.verdict.errors:
            self._stuck[dimension] = [trials[size] for size in accepted]
            cause = f"is declared dynamic, and onnxruntime fails at every size tried but {dimension.size}"
            for name, index in sorted(dimension.axes):
                self.verdict.add(Finding("fixed axis", f"{name}[{index}]", cause, _why_fixed(accepted)))
        elif len(companions) > 1:  # the file calls them independent; 1 is avoided because it broadcasts
            self._attempt_sizes(dict.fromkeys(companions, 3) | {dimension: 2})
        return max(working, default=0)

    def _attempt_sizes(self, sizes: Mapping[Dimension, int], *, padded: bool = False) -> str:
        parts = [f"{each.name}={sizes[each]}" for each in self.probes.dimensions if each in sizes]
        trial = ", ".join([*parts, "padded masks"] if padded else parts)
        inputs = self.probes.resized(sizes)
        self._attempt(trial, self.probes.padded(inputs) if padded else inputs)
        return trial

    def _attempt(self, trial: str, inputs: Inputs) -> None:
        """torch goes first: the file can be at fault only for inputs that the model accepts."""
        if trial in self._accepted or trial in self._rejected:
            return
        try:
            expected = self.reference.run(inputs)
        except TorchRejects as error:
            self._rejected[trial] = str(error)
        else:
            self._accepted.add(trial)
            self.compare(trial, inputs, expected)

    def explain_fixed_axis(self, name: str, index: int, size: int) -> None:
        remedy = ""
        if name in self.file.inputs:
            dimension = self.probes.dimension_of(name, index)
            remedy = _why_fixed([other for other in dimension.other_sizes() if self._torch_accepts(dimension, other)])
        cause = f"was meant to be dynamic, and the file fixes it at {size}"
        self.verdict.add(Finding("fixed axis", f"{name}[{index}]", cause, remedy))

    def _torch_accepts(self, dimension: Dimension, size: int) -> bool:
        try:
            self.reference.run(self.probes.resized({dimension: size}))
        except TorchRejects:
            return False
        return True

    def notes(self) -> Iterator[str]:
        if not self.probes.dimensions:
            yield "the file's inputs have no dynamic axis, so no other size was tried"
        if self._rejected:
            yield f"torch rejects these too: {listed(self._rejected)} ({next(iter(self._rejected.values()))})"
        if renamed := [f"{name} as {keyword}" for name, keyword in self.reference.binding.items() if name != keyword]:
            yield f"the model was given {listed(renamed)}"
        if dropped := [name for name in self.probes.example if name not in self.file.inputs]:
            yield f"the file has no input for {listed(dropped)}"
