"""Time check, verify and audit on small and large inputs: `python -m benchmarks.commands [--hub]`.

Each is set against the least that its job could cost in the same run, so the ratios hold on a busy machine too.
`--hub` adds BERT base and SmolLM2-135M, which it downloads.
"""

from __future__ import annotations

import functools
import importlib.util
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import torch
import transformers

import loadguard
from loadguard.cli.output import show_table

REPEATS = 3
PACKAGE_COUNTS = (20, 300, 3000)
MODEL_SIZES = ((64, 2), (1024, 16))  # width and layers

HUB_MODELS = ("google-bert/bert-base-uncased", "HuggingFaceTB/SmolLM2-135M-Instruct")

# Linux only: the peak that the kernel reports for a child starts at its parent's size, and this one does not.
PRINT_PEAK = "import atexit; atexit.register(lambda: print(open('/proc/self/status').read()))\n"
VERIFY = "import sys; from loadguard.cli.main import main; sys.exit(main(['verify', *sys.argv[1:]]))"
LOAD_AND_FORWARD = """
import json, sys, torch, transformers
saved_class = json.load(open(sys.argv[1] + "/config.json"))["architectures"][0]
with torch.no_grad():
    getattr(transformers, saved_class).from_pretrained(sys.argv[1])(torch.arange(33).view(3, 11))
"""
LOAD_AND_STEP = """
import sys, diffusers
diffusers.DiffusionPipeline.from_pretrained(sys.argv[1])("a fox", num_inference_steps=1)
"""

Row = tuple[str, str, str, str, str]


def seconds(job: Callable[[], object]) -> float:
    times = []
    for _ in range(REPEATS):
        start = time.perf_counter()
        job()
        times.append(time.perf_counter() - start)
    return min(times)


def python(*arguments: object) -> str:
    return subprocess.run([sys.executable, *map(str, arguments)], check=True, capture_output=True, text=True).stdout


def timed(command: str, case: str, job: Callable[[], object], baseline: str, floor: Callable[[], object]) -> Row:
    ours, least = seconds(job), seconds(floor)
    return command, case, f"{ours * 1000:.1f} ms", f"{least * 1000:.1f} ms ({baseline})", f"{ours / least:.2f}"


def cost(code: str, *arguments: object) -> tuple[float, float, float]:
    """The seconds, CPU seconds and peak MiB of a fresh process."""
    start, used = time.perf_counter(), sum(os.times()[2:4])
    peak = int(python("-c", PRINT_PEAK + code, *arguments).partition("VmHWM:")[2].split()[0]) / 1024
    return time.perf_counter() - start, sum(os.times()[2:4]) - used, peak


def verify_rows(case: str, model: Path, plain: str, fingerprint: Path) -> Iterator[Row]:
    jobs = {
        "plain": (plain, model),
        "verify --save": (VERIFY, model, "--save", fingerprint),
        "verify --against": (VERIFY, model, "--against", fingerprint),
    }
    rounds = [{name: cost(*job) for name, job in jobs.items()} for _ in range(REPEATS)]  # in turn, for a fair share
    best = {name: [min(each) for each in zip(*(costs[name] for costs in rounds), strict=True)] for name in jobs}
    floors = best.pop("plain")
    for name, costs in best.items():
        for unit, ours, least in zip(("s", "s of CPU", "MiB"), costs, floors, strict=True):
            yield name, case, f"{ours:.1f} {unit}", f"{least:.1f} (load and forward)", f"{ours / least:.2f}"


def pin_files(folder: Path, count: int) -> Iterator[Path]:
    """As the lock tools write them, with ten wheels to a package."""
    pins = {"torch": "2.13.0", "transformers": "4.57.6"} | {f"package-{number}": "1.0" for number in range(count - 2)}
    digest = "sha256:" + "ab" * 32
    hashes = f" \\\n    --hash={digest}" * 10
    wheels = f'    {{ url = "https://example.invalid/{"cd" * 50}.whl", hash = "{digest}", size = 1000 }},\n' * 10
    for name, entry in (
        ("requirements.txt", lambda name, version: f"{name}=={version}{hashes}\n"),
        (
            "uv.lock",
            lambda name, version: f'[[package]]\nname = "{name}"\nversion = "{version}"\nwheels = [\n{wheels}]\n',
        ),
    ):
        (folder / name).write_text("".join(entry(*pin) for pin in pins.items()))
        yield folder / name


def check_rows(folder: Path) -> Iterator[Row]:
    start_up = functools.partial(python, "-c", "pass")
    for count in PACKAGE_COUNTS:
        for path in pin_files(folder, count):
            job = functools.partial(python, "-m", "loadguard", "check", path)
            yield timed("check", f"{path.name}, {count} packages", job, "start Python", start_up)


def model_rows(folder: Path, width: int, layers: int) -> Iterator[Row]:
    config = transformers.BertConfig(hidden_size=width, num_hidden_layers=layers, num_attention_heads=4)
    model = transformers.BertModel(config)
    model.save_pretrained(folder / "model")
    case = f"BERT, {sum(weight.nbytes for weight in model.parameters()) / 2**20:.0f} MiB"
    audit = functools.partial(loadguard.audit, model)
    yield timed("audit", case, audit, "state_dict()", model.state_dict)
    with torch.no_grad():
        deep = functools.partial(audit, deep=True)
        yield timed("audit, deep", case, deep, "sum the weights", lambda: [each.sum() for each in model.parameters()])
    yield from verify_rows(case, folder / "model", LOAD_AND_FORWARD, folder / f"{width}.json")


def pipeline_rows(folder: Path) -> Iterator[Row]:
    from loadguard.reproductions import tiny

    tiny.stable_diffusion().save_pretrained(folder / "pipeline")
    yield from verify_rows("tiny Stable Diffusion", folder / "pipeline", LOAD_AND_STEP, folder / "pipeline.json")


def hub_rows(folder: Path) -> Iterator[Row]:
    from huggingface_hub import snapshot_download

    for name in HUB_MODELS:
        model = snapshot_download(name, allow_patterns=["*.json", "*.txt", "model.safetensors"], ignore_patterns="*/*")
        yield from verify_rows(name, Path(model), LOAD_AND_FORWARD, folder / "hub.json")


def main() -> None:
    print(f"torch {torch.__version__}, transformers {transformers.__version__}, best of {REPEATS}\n")
    with tempfile.TemporaryDirectory() as name:
        rows = list(check_rows(Path(name)))
        for size in MODEL_SIZES:
            rows += model_rows(Path(name), *size)
        if importlib.util.find_spec("diffusers"):
            rows += pipeline_rows(Path(name))
        if "--hub" in sys.argv:
            rows += hub_rows(Path(name))
    show_table(("COMMAND", "INPUT", "MEASURED", "BASELINE", "RATIO"), rows)


if __name__ == "__main__":
    main()
