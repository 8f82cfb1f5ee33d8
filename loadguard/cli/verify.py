"""`loadguard verify`: load a model, audit it, and hold it against a fingerprint."""

from __future__ import annotations

import argparse
import contextlib
import gc
import importlib.util
import os
from pathlib import Path
from typing import TYPE_CHECKING, Any

from loadguard.cli import InputError
from loadguard.cli.escaping import escaped_libraries
from loadguard.cli.output import counted, show, show_json
from loadguard.report import Finding, describe

if TYPE_CHECKING:
    from loadguard.cli.fingerprint import Fingerprint

HELP = "load a model, audit it, run it, and compare it with a fingerprint"
DESCRIPTION = """Load a model or pipeline on the CPU with uninitialised memory made visible, audit every value, run it
on fixed inputs, and list what loadguard had to repair. Exits with 1 if the load is wrong, if the model crashes, or if
its tensors, outputs or settings differ from the fingerprint."""

_IN_BRIEF = {"renamed": "renamed", "rearranged": "fused, split or transposed"}  # one example says it all


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="a folder, a hub id, a file of weights or module:function")
    parser.add_argument("--save", type=Path, metavar="FILE", help="write a fingerprint, if nothing is wrong")
    parser.add_argument("--against", type=Path, metavar="FILE", help="fail if the load differs from this fingerprint")
    parser.add_argument("--fail-on-repair", action="store_true", help="fail if the load needed a repair")
    parser.add_argument(
        "--allow", action="append", default=[], metavar="PATTERN", help="tensors or keys that may be missing or unused"
    )
    running = parser.add_mutually_exclusive_group()
    running.add_argument("--inputs", help="your own inputs: a .json or .safetensors file, or module:function")
    running.add_argument("--no-run", action="store_true", help="check tensors and settings, and do not run the model")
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
    loading.add_argument("--file", metavar="NAME", help="one file of weights inside the folder or repository")
    loading.add_argument("--config", metavar="FOLDER", help="the folder or hub id that describes a single file")
    loading.add_argument(
        "--base", metavar="MODEL", help="the base model of an adapter (default: the one that it names)"
    )
    loading.add_argument("--trust-remote-code", action="store_true", help="run Python code that comes with the model")
    loading.add_argument("--allow-pickle", action="store_true", help="read .bin weights, which can run code")


def main(arguments: argparse.Namespace) -> int:
    from loadguard.cli.fingerprint import GIVEN, file
    from loadguard.cli.probe import installed_versions

    # Whatever can be refused is refused before a load that may take minutes.
    saved = file.read(arguments.against) if arguments.against else None
    if saved and GIVEN in saved.runs and not (arguments.inputs or arguments.no_run):
        raise InputError(f"{arguments.against} was saved with --inputs. Pass the same again")
    if arguments.save:
        _require_writable(arguments.save)
    if importlib.util.find_spec("torch") is None:
        raise InputError("torch is not installed")
    versions = installed_versions()
    with escaped_libraries():
        from loadguard.cli.examine import examine

        findings, notes, repairs, fingerprint = examine(arguments, saved, versions)
        if saved and saved.format == 1 and arguments.save and not findings:
            gc.collect()
            findings, notes, repairs, fingerprint = examine(arguments, None, versions)
    ok = not findings and not (repairs and arguments.fail_on_repair)
    if ok and fingerprint and arguments.save:
        file.write(fingerprint, arguments.save)
    ran = [name for name, run in fingerprint.runs.items() if run.outputs] if fingerprint else []
    result = {
        "ok": ok,
        "model": arguments.model,
        "versions": versions,
        "tensors": len(fingerprint.tensors) if fingerprint else None,
        "runs": ran,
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


def _show(
    result: dict[str, Any], lists: dict[str, list[Finding]], saved: Fingerprint | None, arguments: argparse.Namespace
) -> None:
    show(f"{result['model']} on {_listed(result['versions'])}")
    if saved:
        show(f"against {arguments.against}, saved on {_listed(saved.versions)}")
    sections = {
        "Repairs": describe(lists["repairs"]),
        "Notes": describe(note for note in lists["notes"] if note.kind not in _IN_BRIEF),
        "Findings": describe(lists["findings"]),
    }
    for kind, verb in _IN_BRIEF.items():
        if names := [note.name for note in lists["notes"] if note.kind == kind]:
            sections["Notes"].append(f"{counted(len(names), 'tensor')} {verb}, such as {names[0]}")
    for title, lines in sections.items():
        if lines:
            show("", f"{title}:", *(f"  {line}" for line in lines))
    repaired = counted(len(lists["repairs"]), "repair")
    if result["ok"]:
        outcome = f"ok: {counted(result['tensors'], 'tensor')}, {repaired}"
        outcome += f", {counted(len(result['runs']), 'run')}" if result["runs"] else ""
        outcome += ", the same as the fingerprint" if saved else ""
        outcome += "" if result["runs"] else ". The model was not run, so its outputs are not checked"
        outcome += f". Saved {arguments.save}" if arguments.save else ""
    else:
        outcome = f"failed: {counted(len(lists['findings']), 'finding')}, {repaired}"
        outcome += f". {arguments.save} was not written" if arguments.save else ""
    show("", outcome)


def _listed(versions: dict[str, str]) -> str:
    return ", ".join(f"{name} {version}" for name, version in versions.items())
