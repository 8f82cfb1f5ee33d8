"""`loadguard verify`: load a model, audit it, and hold it against a fingerprint."""

from __future__ import annotations

import argparse
import contextlib
import gc
import importlib.util
import os
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any

import loadguard
from loadguard.cli import InputError
from loadguard.cli.output import counted, say, show, show_json
from loadguard.report import Finding, LoadError, describe

if TYPE_CHECKING:
    from loadguard.cli.fingerprint import Fingerprint
    from loadguard.cli.models import Request

HELP = "load a model, audit it, and compare it with a fingerprint"
DESCRIPTION = """Load a transformers or diffusers model or pipeline on the CPU with uninitialised memory made visible,
audit every value, and list what loadguard had to repair. Exits with 1 if the load is wrong or differs from the
fingerprint."""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="a folder or a hub id")
    parser.add_argument("--save", type=Path, metavar="FILE", help="write a fingerprint, if nothing is wrong")
    parser.add_argument("--against", type=Path, metavar="FILE", help="fail if the load differs from this fingerprint")
    parser.add_argument("--fail-on-repair", action="store_true", help="fail if the load needed a repair")
    loading = parser.add_argument_group("loading")
    loading.add_argument(
        "--class", dest="model_class", metavar="NAME", help="such as AutoModel (default: the class that saved it)"
    )
    loading.add_argument(
        "--dtype",
        type=str.lower,
        choices=("float16", "bfloat16", "float32", "float64"),
        help="(default: the library's, which differs between versions)",
    )
    loading.add_argument("--revision", help="a branch, tag or commit on the hub")
    loading.add_argument("--subfolder", help="one model inside the folder or repository")
    loading.add_argument("--variant", help="a variant of the weight files, such as fp16")
    loading.add_argument("--trust-remote-code", action="store_true", help="run Python code that comes with the model")
    loading.add_argument("--allow-pickle", action="store_true", help="read .bin weights, which can run code")


def main(arguments: argparse.Namespace) -> int:
    from loadguard.cli.fingerprint import file
    from loadguard.cli.fingerprint.compare import compare
    from loadguard.cli.models import Request
    from loadguard.cli.probe import installed_versions

    # Whatever can be refused is refused before a load that may take minutes.
    saved = file.read(arguments.against) if arguments.against else None
    if arguments.save:
        _require_writable(arguments.save)
    if importlib.util.find_spec("torch") is None:
        raise InputError("torch is not installed")
    request = Request(*(getattr(arguments, field) for field in Request._fields))
    versions = installed_versions()
    with contextlib.redirect_stdout(sys.stderr):  # a model's own code may print
        findings, repairs, fingerprint = _examine(request, versions)
    notes = []
    if fingerprint:
        drawn = [name for name, entry in fingerprint.tensors.items() if entry.digest is None]
        notes = [Finding("drawn", name, "drawn afresh on every load, so not compared") for name in drawn]
    if saved and fingerprint:
        comparison = compare(saved, fingerprint)
        findings += comparison.differences
        notes += comparison.notes
    ok = not findings and not (repairs and arguments.fail_on_repair)
    if ok and fingerprint and arguments.save:
        file.write(fingerprint, arguments.save)
    result = {
        "ok": ok,
        "model": request.model,
        "versions": versions,
        "tensors": len(fingerprint.tensors) if fingerprint else None,
        "saved": str(arguments.save) if ok and arguments.save else None,
    }
    lists = {"repairs": repairs, "notes": notes, "findings": findings}
    if arguments.json:
        show_json(result | {title: [each._asdict() for each in found] for title, found in lists.items()})
    else:
        _show(result, lists, saved, arguments)
    return 0 if ok else 1


def _require_writable(path: Path) -> None:
    from loadguard.cli.files import read_text
    from loadguard.cli.fingerprint.file import FORMAT_KEY

    if not os.access(path.resolve().parent, os.W_OK):
        raise InputError(f"{path}: its folder does not exist or cannot be written")
    if path.is_dir():
        raise InputError(f"{path}: this is a folder, and a file is needed")
    if path.exists():
        with contextlib.suppress(InputError):
            text = read_text(path) if path.is_file() else "a device"
            if FORMAT_KEY in text or not text.strip():
                return
        raise InputError(f"{path}: exists and is not a fingerprint, so it is left as it is")


def _examine(request: Request, versions: dict[str, str]) -> tuple[list[Finding], list[Finding], Fingerprint | None]:
    """What is wrong, what was repaired, and the fingerprint unless the load was refused."""
    import torch

    from loadguard.cli.fingerprint.take import take
    from loadguard.cli.repairs import Repairs

    loadguard.install()
    say(f"loading {request.model}")
    with contextlib.closing(Repairs()) as heard:
        untouched = torch.manual_seed(1).get_state()
        try:
            model = _load(request)
        except LoadError as error:
            return error.findings or [Finding("refused", request.model, str(error))], heard.take(), None
        repairs = heard.take()
        has_drawn = not torch.equal(untouched, torch.get_rng_state())
    say("auditing")
    findings = loadguard.audit(model, deep=True).findings
    fingerprint = take(model, request.model, versions)
    if has_drawn or any(repair.kind == "drawn" for repair in repairs):
        # The libraries do not all say what they drew, so another seed has to show it. One copy is held at a time.
        del model
        gc.collect()
        say("loading again, to find the tensors that are drawn afresh")
        torch.manual_seed(2)
        other = take(_load(request), request.model, versions).tensors
        for name, entry in fingerprint.tensors.items():
            if name not in other or other[name].digest != entry.digest:
                fingerprint.tensors[name] = entry._replace(digest=None, sketch=None)
    return findings, repairs, fingerprint


def _load(request: Request) -> Any:
    from loadguard.cli.models import load
    from loadguard.cli.uninitialised import visible_uninitialised_memory

    with visible_uninitialised_memory():
        return load(request)


def _show(
    result: dict[str, Any], lists: dict[str, list[Finding]], saved: Fingerprint | None, arguments: argparse.Namespace
) -> None:
    show(f"{result['model']} on {_listed(result['versions'])}")
    if saved:
        show(f"against {arguments.against}, saved on {_listed(saved.versions)}")
    renames = [note for note in lists["notes"] if note.kind == "renamed"]
    sections = {
        "Repairs": describe(lists["repairs"]),
        "Notes": describe(note for note in lists["notes"] if note.kind != "renamed"),
        "Findings": describe(lists["findings"]),
    }
    if renames:  # one example says it all, and --json has the rest
        sections["Notes"].append(f"{counted(len(renames), 'tensor')} renamed, such as {renames[0].name}")
    for title, lines in sections.items():
        if lines:
            show("", f"{title}:", *(f"  {line}" for line in lines))
    repaired = counted(len(lists["repairs"]), "repair")
    if result["ok"]:
        outcome = f"ok: {counted(result['tensors'], 'tensor')}, {repaired}"
        outcome += ", the same as the fingerprint" if saved else ""
        outcome += f". Saved {arguments.save}" if arguments.save else ""
    else:
        outcome = f"failed: {counted(len(lists['findings']), 'finding')}, {repaired}"
        outcome += f". {arguments.save} was not written" if arguments.save else ""
    show("", outcome)


def _listed(versions: dict[str, str]) -> str:
    return ", ".join(f"{name} {version}" for name, version in versions.items())
