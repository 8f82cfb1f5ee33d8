"""Load every architecture without and with loadguard, and compare it with an eager build.

python -m benchmarks.sweep [SUITE ...] [--only NAME ...] [--json FILE]

Exits with 1 if any guarded load is wrong, is refused, raises a false alarm, or crashes where stock does not.
"""

import argparse
import collections
import contextlib
import gc
import importlib
import importlib.util
import json
import logging
import os
import sys
import time
import warnings
from pathlib import Path

import torch

import loadguard
from benchmarks.sweep.isolate import Stopped, in_fork
from benchmarks.sweep.suites import SUITES
from benchmarks.sweep.trial import CRASHED, RIGHT, VERDICTS, WRONG, run_trial

# What most models import. A fork would otherwise import it again for each one.
_SHARED_MODULES = {
    "transformers": (
        *("modeling_utils", "modeling_layers", "masking_utils", "generation.utils", "processing_utils"),
        *("models.auto.modeling_auto", "models.llama.modeling_llama", "conversion_mapping"),
        *("models.auto.processing_auto", "image_processing_backends", "models.encoder_decoder"),
    ),
    "diffusers": ("models.modeling_utils",),
}


def warm_up(library):
    importlib.import_module(library)
    for module in _SHARED_MODULES.get(library, ()):
        with contextlib.suppress(ModuleNotFoundError):  # not in every version
            importlib.import_module(f"{library}.{module}")
    # These import torch's meta kernels and loadguard's patches.
    with torch.device("meta"):
        torch.ones(1).normal_().add(1)
    loadguard.install()
    loadguard.uninstall()


def sweep(suite, names, options):
    gc.freeze()
    for name in names:
        start = time.perf_counter()
        try:
            result = in_fork(run_trial, suite, name, cpu_seconds=options.seconds, resident_bytes=options.gb << 30)
        except Stopped as stop:
            result = {"stopped": str(stop)}
        if options.verbose:
            print(f"{name} {time.perf_counter() - start:.1f} s {result}", file=sys.stderr, flush=True)
        yield name, result


def report(results):
    """Print the counts and every model that is not right. Returns the number of loads that loadguard got wrong."""
    counts, lines, faults = collections.defaultdict(collections.Counter), [], 0
    for name, result in results.items():
        lines += [f"  {state}: {name}: {result[state]}" for state in ("unbuilt", "stopped") if state in result]
        for way, sides in result.get("loads", {}).items():
            for side, (verdict, _) in sides.items():
                counts[way, side][verdict] += 1
            verdict, detail = sides["guarded"]
            if verdict != RIGHT:
                faults += verdict != CRASHED or sides["stock"][0] in (RIGHT, WRONG)
                lines.append(f"  {verdict}: {name}, {way}: {detail} (stock: {sides['stock'][0]})")
    print(f"  {sum('loads' in result for result in results.values())} of {len(results)} models built")
    print(f"  {'':24}" + "".join(f"{verdict:>12}" for verdict in VERDICTS))
    for (way, side), count in counts.items():
        print(f"  {way:16}{side:8}" + "".join(f"{count[verdict]:12}" for verdict in VERDICTS))
    print(*sorted(lines), sep="\n", flush=True)
    return faults


def parse_options():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("suites", nargs="*", metavar="SUITE", help=f"{', '.join(SUITES)} (default: all installed)")
    parser.add_argument("--only", nargs="+", metavar="NAME", help="these models alone")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write every result here")
    parser.add_argument("--seconds", type=int, default=30, help="CPU time for one model (default: 30)")
    parser.add_argument("--gb", type=int, default=6, help="resident memory for one model (default: 6)")
    parser.add_argument("--verbose", action="store_true", help="print each result as it comes")
    options = parser.parse_args()
    if unknown := set(options.suites) - set(SUITES):
        parser.error(f"no such suite: {', '.join(sorted(unknown))}")
    return options


def quieten():
    # Some default configs name a backbone on the hub.
    os.environ.update(HF_HUB_OFFLINE="1", HF_HUB_DISABLE_PROGRESS_BARS="1")
    os.environ.update(TRANSFORMERS_VERBOSITY="critical", DIFFUSERS_VERBOSITY="critical")
    logging.getLogger().addHandler(logging.NullHandler())
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)  # a thread pool does not survive a fork


def main():
    options = parse_options()
    quieten()
    everything, faults = {}, 0
    for title in options.suites or [key for key, suite in SUITES.items() if importlib.util.find_spec(suite.library)]:
        suite, start = SUITES[title], time.perf_counter()
        warm_up(suite.library)
        names = [name for name in suite.names() if options.only is None or name in options.only]
        everything[title] = dict(sweep(suite, names, options))
        version = sys.modules[suite.library].__version__
        print(f"{title}: {suite.library} {version}, torch {torch.__version__}, {time.perf_counter() - start:.0f} s")
        faults += report(everything[title])
        if options.json:
            options.json.write_text(json.dumps(everything, indent=1))
    return 1 if faults else 0


if __name__ == "__main__":
    sys.exit(main())
