"""`loadguard probe`: whether each fault is there on the installed stack, and whether its patch repairs it."""

from __future__ import annotations

import argparse
from collections import Counter
from typing import TYPE_CHECKING, NamedTuple

import loadguard
from loadguard.catalogue import PATCHES, Patch
from loadguard.cli import InputError
from loadguard.cli.output import say, show, show_json, show_table

if TYPE_CHECKING:
    from loadguard.cli.probe_worker import Attempt, Worker

HELP = "reproduce each fault on the installed versions, without and with its patch"
DESCRIPTION = """Run a small offline reproduction of each fault, without and with its patch, and print broken, repaired,
not affected or could not run. Exits with 1 if a fault is left, if any patch has failed, or if the catalogue is wrong
about these versions."""

TIMEOUT_SECONDS = 120.0
DETAIL_WIDTH = 100


class Verdict(NamedTuple):
    patch: str
    result: str  # broken, repaired, not affected or could not run
    expected: bool  # whether the gate says that this stack has the fault
    detail: str
    problem: str = ""  # why this verdict fails the probe


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("patches", nargs="*", type=str.lower, metavar="PATCH", help="patch ids (default: all)")
    parser.add_argument(
        "--timeout",
        type=float,
        default=TIMEOUT_SECONDS,
        metavar="SECONDS",
        help="after this long a reproduction counts as hung (default: %(default)g)",
    )


def main(arguments: argparse.Namespace) -> int:
    from loadguard.cli.probe_worker import Worker

    if unknown := [name for name in arguments.patches if name not in PATCHES]:
        raise InputError(f"unknown patch id {', '.join(unknown)}. Known ids: {', '.join(PATCHES)}")
    if not 0 < arguments.timeout <= 86400:
        raise InputError("--timeout must be above 0 and at most 86400")
    loadguard.install(only=())  # a bad LOADGUARD_SKIP is bad input, not a fault in every reproduction
    versions = installed_versions()
    if "torch" not in versions:
        raise InputError("torch is not installed, so there is nothing to probe")
    patches = [PATCHES[name] for name in dict.fromkeys(arguments.patches or PATCHES)]
    verdicts = []
    with Worker(arguments.timeout) as worker:
        for number, patch in enumerate(patches, 1):
            say(f"[{number}/{len(patches)}] {patch.id}")
            verdicts.append(judge(patch, versions, *attempts(patch, worker)))
    ok = not any(verdict.problem for verdict in verdicts)
    if arguments.json:
        show_json({"ok": ok, "versions": versions, "patches": [verdict._asdict() for verdict in verdicts]})
    else:
        _show(versions, verdicts)
    return 0 if ok else 1


def installed_versions() -> dict[str, str]:
    from loadguard.cli import pins

    return {pin.library: pin.version for pin in pins.installed() if pin.version}


def attempts(patch: Patch, worker: Worker) -> tuple[Attempt, Attempt]:
    """The reproduction without its patch and with it. Those that do not build on it stay on."""
    reproduction = f"loadguard.reproductions.{patch.stem}"
    patched = worker.attempt(reproduction, patch.id, patched=True)
    if patched.outcome == "could not run":
        return patched, patched
    return worker.attempt(reproduction, patch.id, patched=False), patched


def judge(patch: Patch, versions: dict[str, str], unpatched: Attempt, patched: Attempt) -> Verdict:
    expected = patch.affects(versions)
    if patch.is_by_shape:
        expected = expected and patched.status not in ("not needed", "pending")
    if patched.outcome == "failed":
        cause = "the fault is left" if unpatched.outcome == "failed" else "it fails only with the patch"
        state = f" (patch {patched.status})" if patched.status else ""
        return Verdict(patch.id, "broken", expected, patched.detail, f"{cause}{state}: {patched.detail}")
    is_broken = patched.status.startswith(("failed", "displaced"))
    problem = f"patch {patched.status}" if is_broken else next((f"patch {other}" for other in patched.others), "")
    for attempt in (patched, unpatched):
        if attempt.outcome == "could not run":
            return Verdict(patch.id, "could not run", expected, attempt.detail, problem)
    seen = unpatched.outcome == "failed"
    if not problem and seen != expected:
        problem = f"the gate says that these versions {'have' if expected else 'lack'} the fault, and it "
        problem += f"showed: {unpatched.detail}" if seen else "did not show"
    return Verdict(patch.id, "repaired" if seen else "not affected", expected, unpatched.detail, problem)


def _show(versions: dict[str, str], verdicts: list[Verdict]) -> None:
    show(", ".join(f"{name} {version}" for name, version in versions.items()), "")
    show_table(("PATCH", "RESULT", "DETAIL"), ((each.patch, each.result, _short(each.detail)) for each in verdicts))
    problems = [f"failed: {verdict.patch}: {verdict.problem}" for verdict in verdicts if verdict.problem]
    counts = ", ".join(f"{count} {result}" for result, count in Counter(each.result for each in verdicts).items())
    show(*problems, counts if problems else f"ok: {counts}")


def _short(detail: str) -> str:
    return detail if len(detail) <= DETAIL_WIDTH else f"{detail[: DETAIL_WIDTH - 3]}..."
