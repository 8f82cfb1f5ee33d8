"""Build every architecture on meta, `materialize` it, and compare it with eager builds.

python -m benchmarks.sweep.initialised SUITE [--only NAME ...] [--every N] [--millions N]

What two eager builds agree on must be equal bit for bit, and the rest must have their distribution.
"""

import argparse
import collections
import gc
import logging
import math
import os
import random
import sys
import warnings

import numpy
import torch

import loadguard
from benchmarks.sweep.__main__ import warm_up
from benchmarks.sweep.compare import contents, same_bits
from benchmarks.sweep.isolate import Stopped, in_fork
from benchmarks.sweep.suites import SUITES
from benchmarks.sweep.trial import attempt, described

_SAMPLE = 20_000


def _built(build, seed):
    random.seed(seed)
    numpy.random.seed(seed)
    torch.manual_seed(seed)
    return build()


def distance(a, b):
    """The Kolmogorov-Smirnov statistic of two tensors of one size, scaled so that chance exceeds 3 once in 10^7."""
    picks = torch.randperm(a.numel())[:_SAMPLE] if _SAMPLE < a.numel() < 10 * _SAMPLE else None
    picks = torch.randint(a.numel(), (_SAMPLE,)) if a.numel() >= 10 * _SAMPLE else picks
    a, b = (x.detach().flatten()[slice(None) if picks is None else picks].double().sort().values for x in (a, b))
    points = torch.cat([a, b])
    gaps = torch.searchsorted(a, points, right=True) - torch.searchsorted(b, points, right=True)
    return float(gaps.abs().max()) / math.sqrt(2 * len(a))


def differences(model, eager, other):
    """`eager` and `other` are two builds with different seeds."""
    have, first, second = map(contents, (model, eager, other))
    first_names, found = {}, []
    for name, wanted in first.items():
        tensor = have.get(name)
        if not isinstance(wanted, torch.Tensor) or wanted.is_meta or wanted.layout != torch.strided:
            continue
        if tensor is None or tensor.is_meta:
            found.append(f"{name} has no value")
        elif (tensor.dtype, tensor.shape, tensor.requires_grad) != (wanted.dtype, wanted.shape, wanted.requires_grad):
            found += [f"{name} has another type or shape"] * wanted.is_leaf
        elif tensor is not have[first_names.setdefault(id(wanted), name)] and isinstance(wanted, torch.nn.Parameter):
            found.append(f"{name} is not tied")
        elif same_bits(wanted, second[name]):
            found += [f"{name} differs"] * (not same_bits(tensor, wanted))
        elif wanted.is_complex():
            continue
        elif distance(tensor, wanted) > max(3, 3 * distance(second[name], wanted)):
            found.append(f"{name} has another distribution")
        elif wanted.dim() > 1 and wanted.is_floating_point() and wanted.shape[-1] > 3:
            found += [f"{name} has other zero rows"] * (not torch.equal(wanted.any(-1), tensor.any(-1)))
    return found


def run_trial(suite, name, millions):
    torch.use_deterministic_algorithms(True)  # torch.empty gives NaN
    for steps in suite.sizes:
        build, error = attempt(suite.builder, name, steps)
        if error is None:
            loadguard.install(strict=True)
            with torch.device("meta"):
                model, error = attempt(_built, build, 0)
            loadguard.uninstall()
        if error is None and sum(weight.numel() for weight in model.parameters()) > millions * 10**6:
            return "unbuilt", "too large"
        if error is None:
            eager, error = attempt(lambda build=build: [_built(build, seed) for seed in (1, 2)])
        if error is None:
            break
    else:
        return "unbuilt", described(error)
    loadguard.install(strict=True)
    if error := attempt(loadguard.materialize, model, "cpu", 0)[1]:
        if not isinstance(error, loadguard.LoadError):
            return "crashed", described(error)
        tensors = contents(eager[0])
        is_garbage = all(each.name in tensors and tensors[each.name].isnan().all() for each in error.findings)
        return "refused, as the eager build has garbage" if is_garbage else "refused", described(error)
    found = differences(model, *eager)
    return ("wrong", f"{len(found)}: {'; '.join(found[:3])}") if found else ("right", "")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("suite", choices=SUITES)
    parser.add_argument("--only", nargs="+", metavar="NAME", help="these models alone")
    parser.add_argument("--every", type=int, default=1, metavar="N", help="every N-th model")
    parser.add_argument("--millions", type=int, default=60, metavar="N", help="leave out models with more weights")
    options = parser.parse_args()
    os.environ.update(HF_HUB_OFFLINE="1", TRANSFORMERS_VERBOSITY="critical", DIFFUSERS_VERBOSITY="critical")
    logging.getLogger().addHandler(logging.NullHandler())
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)  # a thread pool does not survive a fork
    suite, counts = SUITES[options.suite], collections.Counter()
    warm_up(suite.library)
    names = options.only or suite.names()[:: options.every]
    limits = {
        "cpu_seconds": max(20, options.millions // 3),
        "resident_bytes": max(4 << 30, options.millions * 30 << 20),
    }
    gc.freeze()
    for name in names:
        try:
            verdict, detail = in_fork(run_trial, suite, name, options.millions, **limits)
        except Stopped as stop:
            verdict, detail = "unbuilt", str(stop)
        counts[verdict] += 1
        if verdict != "right":
            print(f"{verdict}: {name}: {detail}", flush=True)
    print(", ".join(f"{count} {verdict}" for verdict, count in counts.most_common()))
    return 1 if counts.keys() & {"wrong", "crashed", "refused"} else 0


if __name__ == "__main__":
    sys.exit(main())
