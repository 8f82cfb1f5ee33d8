"""Running a loaded model on fixed inputs, or on those that a fingerprint kept."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from loadguard.cli.behaviour import inputs, observe, trials
from loadguard.cli.behaviour.arithmetic import NARROW, Repeatable
from loadguard.cli.behaviour.given import Arguments
from loadguard.cli.behaviour.inputs import Inputs
from loadguard.cli.behaviour.trials import FORWARD, GENERATE, Trial
from loadguard.cli.fingerprint import GIVEN, Run
from loadguard.cli.fingerprint.sketch import distance
from loadguard.cli.fingerprint.take import is_quantised
from loadguard.cli.models import Loaded
from loadguard.cli.output import say_traceback, summary_of, working
from loadguard.core.loading.audit import components
from loadguard.report import Finding

TOLERANCE = 1e-4  # of an output's norm
QUANTISED_TOLERANCE = 0.05  # their kernels compute in 8 or 16 bits
_MARGIN = 20  # over what one change of rounding does
_LOOSEST = 0.2

_OWN_INPUTS = "Give inputs that suit it with --inputs."


class Runner:
    def __init__(self, loaded: Loaded, saved: dict[str, Run], *, is_saving: bool, shows_tracebacks: bool) -> None:
        self.loaded, self.saved, self.is_saving, self.shows_tracebacks = loaded, saved, is_saving, shows_tracebacks
        self.runs: dict[str, Run] = {}
        self.findings: list[Finding] = []
        self.notes: list[Finding] = []

    def run(self, given: Arguments | None) -> None:
        for module in components(self.loaded.model).values():
            module.eval()
        if given is not None:
            self._try(Trial(GIVEN, self.loaded.model, self._call_with(given), [{}], True))
        for trial in (*trials.of_whole(self.loaded), *trials.forwards(self.loaded)):
            # The user's inputs may be there because ours do not suit.
            trial = trial._replace(is_sure=False, is_in_range=False) if given is not None else trial
            if (run := self._try(trial)) and trial.name.endswith(FORWARD):
                self._try_in_16_bits(trial, run)
                self._try_generating(trial, run)
        reported = {each.name for each in (*self.findings, *self.notes)}
        for name in (name for name, run in self.saved.items() if run.outputs and name not in {*self.runs, *reported}):
            if not (name.endswith(GENERATE) and name.removesuffix(GENERATE) + FORWARD in reported):
                self.findings.append(Finding("crash", name, "ran for the fingerprint, and this model has no such call"))
        if self.runs:  # then it is no news that a part takes inputs that cannot be made
            self.notes = [
                note for note in self.notes if "/" not in note.name and not (given and note.kind == "not run")
            ]

    def _call_with(self, given: Arguments) -> Any:
        dtype, device, _ = _arithmetic(self.loaded.model)

        def fitted(value: Any) -> Any:
            if not isinstance(value, Tensor):
                return value
            return value.to(device, dtype if value.is_floating_point() else None, copy=True)

        call = getattr(self.loaded.model, "encode" if trials.is_sentence_encoder(self.loaded.model) else "__call__")
        return lambda: call(*map(fitted, given[0]), **{name: fitted(value) for name, value in given[1].items()})

    def _try(self, trial: Trial, *, tolerance: float | None = None, is_native: bool = False) -> Run | None:
        saved, errors = self.saved.get(trial.name), []
        for attempt in [saved.inputs] if saved else trial.attempts:
            try:
                with working(f"running {trial.name}"):
                    run = self._run(trial, attempt, tolerance, is_native)
            except Exception as error:  # noqa: BLE001  The model's own code, whose crash is the result.
                if self.shows_tracebacks:
                    say_traceback(error)
                errors.append((summary_of(error), isinstance(error, observe.NotANumber)))
            else:
                self.runs[trial.name] = run
                return run
        self._report(trial, errors, is_native)
        return None

    def _report(self, trial: Trial, errors: list[tuple[str, bool]], is_native: bool) -> None:
        if not errors:
            self.notes.append(Finding("not run", trial.name, "no inputs can be made for it", _OWN_INPUTS))
            return
        error, is_nan = next((each for each in errors if each[1] and trial.is_in_range), errors[0])
        has_run = trial.name in self.saved
        if is_native and ("not implemented for" in error or (is_nan and not has_run)):  # the CPU's lack, or overflow
            self.notes.append(Finding("not run", trial.name, error))
        elif has_run:
            self.findings.append(
                Finding("crash", trial.name, f"ran for the fingerprint, and now fails with {error.rstrip('.')}")
            )
        elif trial.is_sure or (is_nan and trial.is_in_range):
            remedy = "" if trial.name == GIVEN else "If the model needs other inputs, give them with --inputs."
            self.findings.append(Finding("crash", trial.name, f"fails with {error.rstrip('.')}", remedy))
        else:
            cause = f"no inputs can be made for it: a guess gave {error.rstrip('.')}"
            self.notes.append(Finding("not run", trial.name, cause, _OWN_INPUTS))

    def _run(self, trial: Trial, attempt: Inputs, tolerance: float | None, is_native: bool) -> Run:
        dtype, device, widens = _arithmetic(trial.model, is_native)

        def outputs(watching: contextlib.AbstractContextManager[Any]) -> Any:
            arguments = inputs.tensors(attempt, dtype, device)
            with watching as modules, _repeatable(widens):
                result = trial.call(**arguments)
            return observe.sketches(result, mask), modules

        mask = inputs.tensors(attempt.get("attention_mask"), dtype, device)
        if is_native:
            outputs(contextlib.nullcontext())
            return Run(attempt, 0.0, {}, {})
        sketches, modules = outputs(observe.traced(trial.model, mask, is_cached_step=trial.name.endswith(GENERATE)))
        if tolerance is None:
            tolerance = QUANTISED_TOLERANCE if is_quantised(trial.model) else TOLERANCE
            if self.is_saving:  # some models magnify a rounding
                again, _ = outputs(observe.nudged(trial.model))
                moves = {name: _MARGIN * distance(each, again.get(name)) for name, each in sketches.items()}
                for name in (name for name, move in moves.items() if move > _LOOSEST):
                    cause = "changes from run to run or with any rounding, so it is not compared"
                    self.notes.append(Finding("unstable", f"{name} of {trial.name}", cause))
                    del sketches[name]
                tolerance = float(f"{max([tolerance, *(moves[name] for name in sketches)]):.1g}")
        return Run(attempt, tolerance, sketches, modules)

    def _try_in_16_bits(self, trial: Trial, run: Run) -> None:
        """Only to see that it runs: widening would hide a clash of dtypes, and an overflow."""
        if _arithmetic(trial.model)[2]:
            # Most CPUs are slow in 16 bits, so this is one padded row, and a short one where any length will do.
            is_plain_text = trials.generates(trial.model) and len(run.inputs) == 2
            short = inputs.cut(run.inputs, slice(1, 2), 5 if is_plain_text else None)
            self._try(trial._replace(name=f"{trial.name} in 16 bits", attempts=[short]), is_native=True)

    def _try_generating(self, trial: Trial, run: Run) -> None:
        name = trial.name.removesuffix(FORWARD) + GENERATE
        saved = self.saved.get(name)
        if saved or (trials.generates(trial.model) and not trials.is_a(self.loaded.model, "DiffusionPipeline")):
            greedy = trials.Greedy(trial.model, saved.tokens if saved else None)
            trial = trial._replace(name=name, call=greedy.generate, attempts=[trials.prompt_of(run.inputs)])
            if generated := self._try(trial, tolerance=run.tolerance):
                self.runs[name] = generated._replace(tokens=greedy.tokens)


def _arithmetic(model: Any, is_native: bool = False) -> tuple[torch.dtype, torch.device, bool]:
    """The dtype and device for inputs, and whether 16-bit weights are widened."""
    weights = [weight for module in components(model).values() for weight in module.parameters()]
    dtypes = [weight.dtype for weight in weights if weight.is_floating_point() and weight.element_size() > 1]
    device = next((weight.device for weight in weights if not weight.is_meta), torch.device("cpu"))
    widens = not is_native and any(dtype in NARROW for dtype in dtypes) and not is_quantised(model)
    return torch.float32 if widens or not dtypes else dtypes[0], device, widens


@contextlib.contextmanager
def _repeatable(widens: bool) -> Iterator[None]:
    torch.manual_seed(0)  # for the kinds of draw that are not replaced
    with torch.no_grad(), Repeatable(widens):
        yield
