"""Does `loadguard verify` fail exactly when a model's outputs change?

    OLD_PYTHON -m benchmarks.upgrade save FOLDER    # tiny checkpoints, their outputs and their fingerprints
    NEW_PYTHON -m benchmarks.upgrade check FOLDER   # the verdicts of verify, against the real change in outputs
    ANY_PYTHON -m benchmarks.upgrade edit FOLDER    # the same after one seeded edit of a config or of a weight

`save` builds each text and image architecture of transformers, unless FOLDER has checkpoints already. The truth comes
from other inputs than verify's, and from the whole outputs. Exits with 1 on a missed change or a false alarm.
"""

import argparse
import collections
import contextlib
import gc
import io
import json
import os
import random
import shutil
import sys
import tempfile
import warnings
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

import loadguard
from benchmarks.sweep.__main__ import warm_up
from benchmarks.sweep.isolate import Stopped, in_fork
from benchmarks.sweep.suites import SUITES
from loadguard.cli.main import main as command

FINGERPRINT, TRUTH = "fingerprint.json", "outputs.tensors"
HEADS = ("SEQ_TO_SEQ_CAUSAL_LM", "MASKED_LM", "CAUSAL_LM", "IMAGE_CLASSIFICATION")
MOST_PARAMETERS = 5_000_000
TOLERANCE = 1e-4
EDITS = {  # by the end of a setting's name
    ("_eps", "_epsilon"): lambda value: value * 10,
    ("_act", "activation", "activation_function"): lambda value: "relu" if value != "relu" else "gelu",
    ("_theta", "_factor", "_scale", "_multiplier", "_softcapping"): lambda value: value * 2,
    ("_window", "_per_tok"): lambda value: max(1, value // 2),
}


def architectures():
    from transformers.models.auto import modeling_auto

    return sorted({name for head in HEADS for name in getattr(modeling_auto, f"MODEL_FOR_{head}_MAPPING_NAMES")})


def build(name, folder):
    suite = SUITES["transformers-saved"]
    for steps in suite.sizes:
        with contextlib.suppress(Exception):  # then the next way to shrink it
            make = suite.builder(name, steps)
            with torch.device("meta"):
                if sum(weight.numel() for weight in make().parameters()) > MOST_PARAMETERS:
                    continue
            torch.manual_seed(0)
            model = make().eval()
            for weight in model.parameters():
                weight.data += 0.05 * torch.randn_like(weight)  # as if trained: no bias is zero
            real_outputs(model)
            return model.save_pretrained(folder)


@torch.no_grad()
def real_outputs(model, pad=None):
    draw = random.Random(1)
    if model.main_input_name == "pixel_values":
        side = getattr(model.config, "image_size", 224)
        pixels = torch.arange(3.0 * side * side, dtype=torch.float64).square().sin().view(1, 3, side, side)
        return {"image": model(pixel_values=pixels.to(model.dtype)).logits}
    ids = torch.tensor([[draw.randrange(5, 100) for _ in range(8)] for _ in range(2)])
    ids[1, :2] = pad or 0
    batch = {"input_ids": ids, "attention_mask": torch.tensor([[1] * 8, [0, 0] + [1] * 6])}
    decoded = {"decoder_input_ids": ids} if model.config.is_encoder_decoder else {}
    logits = model(**batch, **decoded).logits
    found = {"text": logits[:, 2:] if logits.dim() == 3 else logits}
    if model.can_generate() and "Masked" not in type(model).__name__:
        steps = model.generate(
            **batch, max_new_tokens=5, do_sample=False, num_beams=1, output_logits=True, return_dict_in_generate=True
        )
        found["generation"] = torch.stack(steps.logits)
    return found


def outputs_of(folder):
    import transformers

    loadguard.install()
    config = json.loads((folder / "config.json").read_text())
    # In float32, so that a 16-bit checkpoint's truth is not its kernels' rounding.
    model = getattr(transformers, config["architectures"][0]).from_pretrained(folder).float()
    found = real_outputs(model, config.get("pad_token_id", config.get("pad_index")))
    return {name: tensor.float().contiguous() for name, tensor in found.items()}


def real_change(folder):
    """What has changed, or "" if nothing."""
    try:
        now = outputs_of(folder)
    except Exception as error:  # noqa: BLE001  Any crash is a change.
        return f"{type(error).__name__}: {' '.join(str(error).split())[:80]}"
    for name, before in load_file(folder / TRUTH).items():
        if name not in now or before.shape != now[name].shape:
            return f"{name} has another shape"
        if not torch.allclose(before, now[name], TOLERANCE, TOLERANCE):
            return f"{name} moved by {(before - now[name]).abs().max():.2g}"
    return ""


def verify(folder, option):
    """The first finding, or "" if it passes."""
    out, err = io.StringIO(), io.StringIO()
    with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
        status = command(["verify", str(folder), option, str(folder / FINGERPRINT), "--json"])
    if status == 2:
        return err.getvalue().splitlines()[-1][:200]
    findings = json.loads(out.getvalue())["findings"]
    first = min(findings, key=lambda finding: finding["kind"] != "output", default=None)
    return f"{first['name']}: {first['cause'][:200]}. {first['remedy']}" if status else ""


def save(folder):
    if not folder.exists():
        build(folder.name, folder)
    if not folder.exists():
        return [("not built", "")]
    save_file(outputs_of(folder), folder / TRUTH)
    finding = verify(folder, "--save")
    return [("false alarm" if finding else "saved", finding)]


def judged(change, finding):
    if change:
        return ("caught", f"{change} | {finding}") if finding else ("missed", change)
    return ("false alarm", finding) if finding else ("same", "")


def check(folder):
    return [judged(real_change(folder), verify(folder, "--against"))]


def edit_config(folder, draw):
    config = json.loads((folder / "config.json").read_text())
    choices = [
        (key, change(value))
        for key, value in sorted(config.items())
        for ends, change in EDITS.items()
        if key.endswith(ends) and "initializer" not in key and type(value) in (int, float, str)
        if isinstance(value, str) == ("_act" in ends) and change(value) != value
    ]
    if choices:
        key, value = draw.choice(choices)
        (folder / "config.json").write_text(json.dumps(config | {key: value}))
        return f"{key} = {value}"


def edit_weight(folder, draw):
    weights = {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}
    names = sorted(name for name, tensor in weights.items() if tensor.is_floating_point() and tensor.numel())
    name = draw.choice([name for name in names if "expert" in name] or names)
    weights[name].view(-1)[draw.randrange(weights[name].numel())] += 0.25
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    return f"one value of {name}"


def edit(folder):
    if verify(folder, "--against"):
        return [("fails unedited", "")]
    results = []
    for change in (edit_config, edit_weight):
        with tempfile.TemporaryDirectory() as scratch:
            copy = shutil.copytree(folder, Path(scratch, "model"))
            if what := change(copy, random.Random(folder.name)):
                verdict, detail = judged(what, verify(copy, "--against"))
                results.append((f"{change.__name__.removeprefix('edit_')} {verdict}", detail))
    return results


def guarded_step(step, folder):
    try:
        return step(folder)
    except Exception as error:  # noqa: BLE001  The library's own, on a shrunken model.
        return [("does not run", f"{type(error).__name__}: {error}"[:100])]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("step", choices=("save", "check", "edit"))
    parser.add_argument("folder", type=Path)
    parser.add_argument("--only", nargs="+", metavar="NAME", help="these models alone")
    parser.add_argument("--verbose", action="store_true", help="print every result")
    options = parser.parse_args()
    os.environ.update(HF_HUB_OFFLINE="1", HF_HUB_DISABLE_PROGRESS_BARS="1", TRANSFORMERS_VERBOSITY="critical")
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)  # a thread pool does not survive a fork
    warm_up("transformers")
    found = options.folder.glob("*/config.json" if options.step == "save" else f"*/{FINGERPRINT}")
    names = options.only or sorted(path.parent.name for path in found)
    if not names and options.step != "save":
        parser.error(f"{options.folder} has no fingerprints. Run `save` first")
    step, counts = {"save": save, "check": check, "edit": edit}[options.step], collections.Counter()
    gc.freeze()
    for name in names or architectures():
        try:
            results = in_fork(guarded_step, step, options.folder / name, cpu_seconds=30, resident_bytes=4 << 30)
        except Stopped as stop:
            results = [("stopped", str(stop))]
        for verdict, detail in results:
            counts[verdict] += 1
            if options.verbose or (detail and not verdict.endswith(" caught")):
                print(f"{name}: {verdict}: {detail}", flush=True)
    print(f"torch {torch.__version__}, transformers {sys.modules['transformers'].__version__}")
    print(", ".join(f"{count} {verdict}" for verdict, count in counts.most_common()))
    return int(any(verdict.endswith(("missed", "false alarm")) for verdict in counts))


if __name__ == "__main__":
    sys.exit(main())
