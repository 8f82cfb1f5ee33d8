"""Load each architecture's checkpoint into its other heads and its base model, and read it back as Trainer does.

python -m benchmarks.sweep.heads [NAME ...]

Exits with 1 if a load that works without loadguard is refused or crashes, or a resumed model is wrong.
"""

import collections
import gc
import sys
import tempfile
from pathlib import Path

import torch

import loadguard
from benchmarks.sweep.__main__ import quieten, warm_up
from benchmarks.sweep.isolate import Stopped, in_fork
from benchmarks.sweep.suites import SUITES
from benchmarks.sweep.trial import attempt, build_reference, described

SUITE = SUITES["transformers-saved"]


def classes_of(name):
    import transformers
    from transformers.models.auto import modeling_auto

    tables = [table for title, table in vars(modeling_auto).items() if title.endswith("_MAPPING_NAMES")]
    names = {table[name] for table in tables if isinstance(table.get(name), str)}
    found = (getattr(transformers, each, None) for each in sorted(names))
    return [cls for cls in found if isinstance(cls, type) and issubclass(cls, torch.nn.Module)]


def resumes(build, saved, folder):
    from safetensors.torch import load_file

    model = build()
    model.load_state_dict(load_file(Path(folder, "model.safetensors")), strict=False)
    unsaved = getattr(model, "_keys_to_ignore_on_save", None) or ()
    return all(torch.equal(value, saved[key]) for key, value in model.state_dict().items() if key not in unsaved)


def trial(name):
    built, error = build_reference(SUITE, name)
    with tempfile.TemporaryDirectory() as folder:
        if error or attempt(built[1].model.save_pretrained, folder)[1]:
            return {}, []
        resume = (resumes, built[0], built[1].model.state_dict(), folder)
        counts, faults = collections.Counter(models=1, resumed_stock=bool(attempt(*resume)[0])), []
        loadguard.install(strict=True)
        is_right, error = attempt(*resume)
        counts["resumed_guarded"] += bool(is_right)
        if not is_right:
            faults.append(f"{name}, resumed: {described(error) if error else 'wrong'}")
        errors = {cls: attempt(cls.from_pretrained, folder)[1] for cls in classes_of(name)}
        loadguard.uninstall()
        for cls, error in errors.items():
            if "no key of the checkpoint" in str(error):  # without loadguard every weight is random
                counts.update(nothing_fits=1)
            elif error is None or attempt(cls.from_pretrained, folder)[1] is None:
                counts.update(loads=1, new_errors=error is not None)
                faults += [f"{name}, {cls.__name__}: {described(error)}"] if error else []
    return dict(counts), faults


def main():
    quieten()
    warm_up("transformers")
    gc.freeze()
    totals, has_faults = collections.Counter(), False
    for name in sys.argv[1:] or SUITE.names():
        try:
            counts, faults = in_fork(trial, name, cpu_seconds=30, resident_bytes=6 << 30)
        except Stopped as stop:
            counts, faults = {}, []
            print(f"{name}: stopped: {stop}")
        totals.update(counts)
        has_faults |= bool(faults)
        print("".join(f"{fault}\n" for fault in faults), end="", flush=True)
    print(dict(totals))
    return has_faults


if __name__ == "__main__":
    sys.exit(main())
