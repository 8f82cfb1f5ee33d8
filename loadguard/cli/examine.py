"""The steps of `loadguard verify`: load, audit, fingerprint, run and compare, with one copy of the model in memory."""

from __future__ import annotations

import argparse
import contextlib
import gc
import re
from typing import NamedTuple

import torch

import loadguard
from loadguard.cli import InputError, drawn
from loadguard.cli.behaviour import given, settings
from loadguard.cli.behaviour.runs import Runner
from loadguard.cli.fingerprint import Fingerprint
from loadguard.cli.fingerprint.behaviour import compare_runs, compare_settings
from loadguard.cli.fingerprint.compare import compare
from loadguard.cli.fingerprint.pairing import pair
from loadguard.cli.fingerprint.take import held_by, take
from loadguard.cli.models import Loaded, Request, load
from loadguard.cli.output import say, summary_of, working
from loadguard.cli.repairs import Repairs
from loadguard.cli.uninitialised import visible_uninitialised_memory
from loadguard.refusal import allowed_patterns
from loadguard.report import Finding, LoadError


class Result(NamedTuple):
    findings: list[Finding]
    notes: list[Finding]
    repairs: list[Finding]
    fingerprint: Fingerprint | None  # None: the model did not load


def examine(arguments: argparse.Namespace, saved: Fingerprint | None, versions: dict[str, str]) -> Result:
    loadguard.install()
    patterns = [pattern for each in arguments.allow for pattern in re.findall(r"[^\s,]+", each)]
    with loadguard.allow(*patterns) if patterns else contextlib.nullcontext():
        return _Examination(arguments, saved).result(versions)


class _Examination:
    def __init__(self, arguments: argparse.Namespace, saved: Fingerprint | None) -> None:
        self.arguments, self.saved = arguments, saved
        self.request = Request(*(getattr(arguments, field) for field in Request._fields))
        self.is_format_1 = saved is not None and saved.format == 1  # which holds tensors alone
        self.inputs = given.read(arguments.inputs) if arguments.inputs else None
        self.findings: list[Finding] = []
        self.notes: list[Finding] = []
        self.repairs: list[Finding] = []

    def result(self, versions: dict[str, str]) -> Result:
        try:
            loaded, first_digests = self._load_twice_if_random()
        except LoadError as error:
            findings = error.findings or [Finding("refused", self.request.model, str(error))]
            return Result(drawn.advised(findings) if "allow(" in error.advice else findings, [], self.repairs, None)
        except (InputError, OSError, ImportError):
            raise
        except Exception as error:
            if not self.saved or self.is_format_1 or self.arguments.traceback:
                raise
            cause = f"loaded for the fingerprint, and now fails with {summary_of(error)}"
            return Result([Finding("crash", self.request.model, cause)], [], self.repairs, None)
        say("auditing")
        self.findings += loadguard.audit(loaded.model, deep=True).findings
        self.is_damaged = bool(self.findings)  # a run would only say the same less clearly
        fingerprint = take(loaded.model, self.request.model, versions)
        self._check_tensors(loaded, fingerprint, first_digests)
        if not self.is_format_1:
            fingerprint = self._check_behaviour(loaded, fingerprint)
        return Result(self.findings, self.notes, self.repairs, fingerprint)

    def _load_twice_if_random(self) -> tuple[Loaded, dict[str, str | None]]:
        """The model, and the digests of an earlier load with another seed, if that drew random numbers."""
        say(f"loading {self.request.model}")
        with contextlib.closing(Repairs()) as heard:
            untouched = torch.manual_seed(1).get_state()
            try:
                loaded = self._load()
            finally:
                self.repairs = heard.take()
        if torch.equal(untouched, torch.get_rng_state()) and all(repair.kind != "drawn" for repair in self.repairs):
            return loaded, {}
        # No loader gives an account of buffers, or of a model that the user's own code loads.
        digests = {name: each.digest for name, each in take(loaded.model, "", {}).tensors.items()}
        del loaded
        gc.collect()
        say("loading again, to find the tensors that are drawn afresh")
        torch.manual_seed(2)
        return self._load(), digests

    def _load(self) -> Loaded:
        # A loader knows a pipeline's tensors without their component.
        bare = [pattern.partition("/")[2] for pattern in allowed_patterns() if "/" in pattern]
        allowing = loadguard.allow(*bare) if bare else contextlib.nullcontext()
        with working("loading"), allowing, visible_uninitialised_memory():
            return load(self.request, as_format_1=self.is_format_1)

    def _check_tensors(self, loaded: Loaded, fingerprint: Fingerprint, first_digests: dict[str, str | None]) -> None:
        held, tensors = held_by(loaded.model), fingerprint.tensors
        accounts = drawn.accounts(loaded.model, held)
        names = {name for name, entry in tensors.items() if first_digests.get(name, entry.digest) != entry.digest}
        ids = {id(held[name].tensor) for name in (names if self.is_format_1 else names | accounts.drawn)}
        slots = {name: slot for name, slot in held.items() if id(slot.tensor) in ids}
        tensors.update({name: tensors[name]._replace(digest=None, sketch=None) for name in slots})
        findings, notes = drawn.judge(slots, accounts, ("*",) if self.is_format_1 else allowed_patterns())
        self._add(findings, notes)
        if self.saved:
            # Only outputs can show that the model reads rearranged tensors in their new order.
            has_outputs = not self.arguments.no_run and any(run.outputs for run in self.saved.runs.values())
            live = {name: slot.tensor for name, slot in held.items()} if has_outputs else None
            differences, notes = compare(self.saved, fingerprint, live)
            reported = {(finding.kind, finding.name) for finding in findings}
            self._add([each for each in differences if (each.kind, each.name) not in reported], notes)
        drawn.fix(slots.values())

    def _check_behaviour(self, loaded: Loaded, fingerprint: Fingerprint) -> Fingerprint:
        found, notes = settings.take(loaded)
        self._add([], notes)
        saved_runs = self.saved.runs if self.saved else {}
        runner = Runner(
            loaded, saved_runs, is_saving=bool(self.arguments.save), shows_tracebacks=self.arguments.traceback
        )
        if not self.arguments.no_run and not self.is_damaged:
            runner.run(self.inputs)
        self._add(runner.findings, runner.notes)
        fingerprint = fingerprint._replace(runs=runner.runs, settings=found)
        if self.saved:
            moved, notes = compare_runs(self.saved, fingerprint, pair(self.saved.tensors, fingerprint.tensors))
            self._add(moved, notes)
            self._add(*compare_settings(self.saved, fingerprint, explains=bool(moved)))
        return fingerprint

    def _add(self, findings: list[Finding], notes: list[Finding]) -> None:
        self.findings += findings
        self.notes += notes
