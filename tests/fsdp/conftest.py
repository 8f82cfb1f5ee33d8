"""Runs the tests of this folder on two gloo ranks.

The first of them starts one torchrun, in which each rank runs pytest on all that were selected. Each test then reports
what happened to it there. loadguard is installed for every test.
"""

import functools
import json
import os
import subprocess
import sys
import tempfile
from datetime import timedelta
from pathlib import Path

import pytest

RANKS = 2
CRASH = "Fatal Python error"
FOLDER = os.environ.get("LOADGUARD_TEST_RANKS_FOLDER")  # set inside the launch only
# Taken now, since the fixtures of the test that starts the launch may change it.
ENVIRONMENT = {name: value for name, value in os.environ.items() if not name.startswith("PYTEST_")}


@pytest.fixture(autouse=True)
def _process_group(folder):
    """Each test has its own, so that a rank which fails early never answers the other with a later test's calls."""
    if FOLDER is None:
        yield
        return
    import torch.distributed as dist

    store = dist.FileStore(f"{folder}.store", RANKS)
    timeout = timedelta(seconds=60)  # turns a hang into a failure
    dist.init_process_group("gloo", store=store, rank=int(os.environ["RANK"]), world_size=RANKS, timeout=timeout)
    yield
    store.set(os.environ["RANK"], "done")
    store.wait(list(map(str, range(RANKS))), 2 * timeout)
    dist.destroy_process_group()


@pytest.fixture(autouse=True)
def _guarded_on_each_rank(request):
    if FOLDER is not None:
        request.getfixturevalue("guarded")


@pytest.fixture
def folder(request):
    """A folder that both ranks see."""
    return FOLDER and Path(FOLDER, request.node.name)


def pytest_runtest_logreport(report):
    if FOLDER is not None and (report.when == "call" or not report.passed):
        detail = report.longrepr[2] if report.skipped else report.longreprtext
        with Path(FOLDER, f"rank{os.environ['RANK']}.jsonl").open("a") as file:
            print(json.dumps([report.nodeid, report.outcome, detail]), file=file)


def pytest_pyfunc_call(pyfuncitem):
    if FOLDER is not None:
        return None
    reports, launch = _launch(pyfuncitem.session)
    failures = [
        f"on rank {rank}:\n{detail}"
        for rank, lines in enumerate(reports)
        for test, outcome, detail in lines
        if test == pyfuncitem.nodeid and outcome == "failed"
    ]
    if failures:
        pytest.fail("\n\n".join(failures), pytrace=False)
    for rank, lines in enumerate(reports):
        outcome, detail = next((line[1:] for line in lines if line[0] == pyfuncitem.nodeid), (None, None))
        if outcome is None or (pyfuncitem.nodeid == launch.args[-1] and CRASH in launch.stdout):
            last = lines[-1][0] if lines else "its start"
            pytest.fail(f"rank {rank} stopped after {last}:\n{_cause_in(launch.stdout)}", pytrace=False)
        if outcome == "skipped":
            pytest.skip(detail)
    return True


def _cause_in(output):
    """C++ says why it aborts just before Python's dump of the stack."""
    before, crash, after = output.partition(CRASH)
    return f"{before[-1000:]}{crash}{after[:1000]}" if crash else output[-4000:]


@functools.cache
def _launch(session):
    tests = [item.nodeid for item in session.items if item.path.parent == Path(__file__).parent]
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nnodes=1", f"--nproc-per-node={RANKS}"]
    loopback = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    options = ["-q", "--tb=short", "--capture=sys", "-p", "no:cacheprovider"]  # what C++ prints is not captured
    with tempfile.TemporaryDirectory() as folder:
        environment = {
            **ENVIRONMENT,
            "LOADGUARD_TEST_RANKS_FOLDER": folder,
            "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
            "CUDA_VISIBLE_DEVICES": "",
            "OMP_NUM_THREADS": "1",
        }
        launch = subprocess.run(
            [*torchrun, *loopback, "-m", "pytest", *options, *tests],
            cwd=session.config.rootpath,
            env=environment,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        files = [Path(folder, f"rank{rank}.jsonl") for rank in range(RANKS)]
        return [list(map(json.loads, file.read_text().splitlines())) if file.exists() else [] for file in files], launch
