"""Runs each group's jobs in turn and prints guarded / other for time and peak memory."""

import argparse
import contextlib
import importlib.util
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from unittest import mock

SECONDS_OF_LATER_LOADS = 3


def answer(process):
    line = process.stdout.readline()
    if not line:
        sys.exit(f"this job failed: {process.args[-1]}")
    return json.loads(line)


def run_once(process):
    print(file=process.stdin, flush=True)
    return answer(process)


def start(job):
    command = [sys.executable, "-m", "benchmarks.speed.jobs", json.dumps(job)]
    return subprocess.Popen(command, text=True, stdin=subprocess.PIPE, stdout=subprocess.PIPE)


def warm_up(job):
    """The first process to map a new file can take 80 ms longer, whichever job it runs."""
    with start(job) as process:
        answer(process)
        run_once(process)


def measure(jobs):
    """One fresh process per job. They take turns, load by load, so that the machine's moods hit all of them alike."""
    with contextlib.ExitStack() as stack:
        processes = {label: stack.enter_context(start(job)) for label, job in jobs.items()}
        for process in processes.values():
            answer(process)  # ready
        first = {label: run_once(process) for label, process in processes.items()}
        later, deadline = [], time.perf_counter() + SECONDS_OF_LATER_LOADS
        while len(later) < 5 or time.perf_counter() < deadline:
            later.append({label: run_once(process) for label, process in processes.items()})
    return first, later


def compare(title, ours, others, rounds):
    """Prints medians of guarded / other, and returns the median seconds of each job's later loads.

    `ours` is a guarded job, and `others` maps a label to an unguarded one.
    """
    jobs = {"guarded": (*ours, True), **{label: (*job, False) for label, job in others.items()}}
    orders = (jobs, dict(reversed(jobs.items())))  # or one job would always go first
    warm_up(jobs[next(iter(others))])
    first, later = zip(*(measure(orders[turn % 2]) for turn in range(rounds)), strict=True)
    later = [turn for turns in later for turn in turns]
    seconds = {label: statistics.median(turn[label]["time"] for turn in later) for label in jobs}
    columns = {"first": (first, "time"), "later": (later, "time"), "peak": (first, "peak"), "added": (first, "added")}
    for label in others:
        ratios = "  ".join(
            f"{name} {statistics.median(turn['guarded'][figure] / turn[label][figure] for turn in turns):.3f}"
            for name, (turns, figure) in columns.items()
        )
        times = f"{seconds['guarded'] * 1e3:.1f} / {seconds[label] * 1e3:.1f} ms"
        added = f"{first[0]['guarded']['added']:.0f} / {first[0][label]['added']:.0f} MB added"
        print(f"{title:28} / {label:30} {ratios}  ({times}, {added})", flush=True)
    return seconds


def meta_load(folder, rounds):
    import open_clip
    from safetensors.torch import save_file

    for name in ("ViT-B-16", "ViT-L-14"):
        file = str(folder / f"{name}.safetensors")
        save_file(open_clip.create_model(name).state_dict(), file)
        labels = {
            "init_empty_weights + assign": "empty weights",
            "load_checkpoint_and_dispatch": "dispatch",
            "open_clip's own loader": "own",
            "stock meta recipe (wrong)": "meta",
        }
        others = {label: ("open_clip_recipe", [recipe, name, file]) for label, recipe in labels.items()}
        compare(name, ("open_clip_recipe", ["meta", name, file]), others, rounds)


def from_pretrained(folder, rounds):
    import transformers

    from benchmarks.speed.jobs import llama_config
    from loadguard.reproductions import tiny

    transformers.utils.logging.disable_progress_bar()
    builds = {
        "tiny CLIP": tiny.clip,
        "tiny GPT-2, tied": lambda: transformers.GPT2LMHeadModel(transformers.GPT2Config(n_layer=2, n_embd=24)),
        "CLIP ViT-B/32": lambda: transformers.CLIPModel(transformers.CLIPConfig()),
        "BERT base": lambda: transformers.BertModel(transformers.BertConfig()),
        "Llama, 30 layers, tied": lambda: transformers.LlamaForCausalLM(llama_config()),
        "tiny UNet": lambda: tiny.stable_diffusion().unet,
        "tiny CLIP, subclass": tiny.clip,
        "tiny UNet, subclass": lambda: tiny.stable_diffusion().unet,
        "tiny SD pipeline": tiny.stable_diffusion,
    }
    for index, (title, build) in enumerate(builds.items()):
        model = build()
        model.save_pretrained(folder / str(index))
        library = type(model).__module__.partition(".")[0]
        job = "from_pretrained", [library, type(model).__name__, str(folder / str(index)), "subclass" in title]
        compare(title, job, {"stock from_pretrained": job}, rounds)


def fresh_memory():
    """Whether glibc happens to keep freed weights for the next build would otherwise decide the result."""
    return mock.patch.dict(os.environ, MALLOC_MMAP_THRESHOLD_="131072")


def experts(folder, rounds):
    from safetensors.torch import save_file

    from benchmarks.speed.jobs import mixture

    save_file(mixture().state_dict(), file := str(folder / "experts.safetensors"))
    others = {"init_empty_weights + assign": ("mixture_load", ["empty weights", file])}
    compare("24,000 tensors", ("mixture_load", ["meta", file]), others, rounds)


def meta_build(folder, rounds):
    job = "largest_build", []
    compare("DeepSeek-V3, 671B", job, {"stock": job}, rounds)


def materialize(folder, rounds):
    with fresh_memory():
        for name in ("Llama, 125M", "BERT base", "24 encoder layers, 512 wide", "tiny GPT-2"):
            compare(name, ("initialise", [name, True]), {"an eager build": ("initialise", [name, False])}, rounds)


def eager(folder, rounds):
    jobs = {"forward": ("forward", []), **{f"construction, width {n}": ("construction", [n]) for n in (64, 512)}}
    steps = ["setting a tensor attribute", "ops under a CPU context", ".to()", "deepcopy"]
    steps += ["load_state_dict", "load_state_dict, large list", "load_state_dict, wide"]
    jobs |= {step: ("without_meta", [step]) for step in steps}
    with fresh_memory():
        for title, job in jobs.items():
            compare(title, job, {"stock": job}, rounds)


def scaling(folder, rounds):
    for collects in (True, False):
        times = []
        for tensors in (5_000, 50_000):
            job = "experts", [tensors, collects]
            times.append(compare(f"{tensors} tensors", job, {"stock": job}, rounds).values())
        ours, stock = (large / small for small, large in zip(*times, strict=True))
        print(f"growth with Python's cycle collector {'on' if collects else 'off'}: {ours:.1f}, stock {stock:.1f}")


def threads(folder, rounds):
    subprocess.run([sys.executable, "-m", "benchmarks.speed.threads", str(folder), str(rounds)], check=True)


def startup(folder, rounds):
    def seconds(code):
        timed = f"import time; start = time.perf_counter(); {code}; print(time.perf_counter() - start)"
        return float(subprocess.check_output([sys.executable, "-X", f"pycache_prefix={folder}", "-E", "-c", timed]))

    pairs = [(seconds("import loadguard; loadguard.install()"), seconds("import wrapt")) for _ in range(10 * rounds)]
    print(f"import and install / import wrapt: {statistics.median(ours / theirs for ours, theirs in pairs):.2f}")


def commands(folder, rounds):
    subprocess.run([sys.executable, "-m", "benchmarks.commands"], check=True)


def check_onnx(folder, rounds):
    subprocess.run([sys.executable, "-m", "benchmarks.check_onnx"], check=True)


GROUPS = {
    "startup": (startup, []),
    "meta-load": (meta_load, ["open_clip", "accelerate"]),
    "experts": (experts, ["accelerate"]),
    "meta-build": (meta_build, ["transformers"]),
    "materialize": (materialize, ["transformers"]),
    "from-pretrained": (from_pretrained, ["transformers", "diffusers"]),
    "eager": (eager, ["torch"]),
    "scaling": (scaling, ["torch"]),
    "threads": (threads, ["transformers", "diffusers"]),
    "commands": (commands, ["transformers"]),
    "check-onnx": (check_onnx, ["transformers", "onnxruntime"]),
}


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.speed", description=__doc__)
    parser.add_argument("groups", nargs="*", metavar="GROUP", help=f"of {', '.join(GROUPS)}; all by default")
    parser.add_argument("--rounds", type=int, default=4, help="processes per job; the median counts")
    options = parser.parse_args()
    if unknown := set(options.groups) - set(GROUPS):
        parser.error(f"no such group: {', '.join(sorted(unknown))}")
    for name in options.groups or GROUPS:
        group, needs = GROUPS[name]
        absent = [module for module in needs if importlib.util.find_spec(module) is None]
        print(f"\n{name}" + (f": skipped, needs {', '.join(absent)}" if absent else ""), flush=True)
        if not absent:
            with tempfile.TemporaryDirectory() as folder:
                group(Path(folder), options.rounds)


main()
