"""Each patch against its reproduction, judged as `loadguard probe` judges it."""

import pytest

from loadguard.catalogue import PATCHES
from loadguard.cli import probe
from loadguard.cli.probe_worker import Worker


@pytest.fixture(scope="module")
def worker():
    with Worker(probe.TIMEOUT_SECONDS) as running:
        yield running


@pytest.mark.parametrize("patch", PATCHES.values(), ids=PATCHES)
def test_the_fault_shows_where_its_gate_says_and_the_patch_repairs_it(patch, worker):
    unpatched, patched = probe.attempts(patch, worker)
    verdict = probe.judge(patch, probe.installed_versions(), unpatched, patched)
    if verdict.result == "could not run":
        pytest.skip(verdict.detail)
    assert not verdict.problem, patched.traceback or unpatched.traceback
    assert verdict.result == ("repaired" if verdict.expected else "not affected")
    alone = worker.attempt(f"loadguard.reproductions.{patch.stem}", patch.id, patched=True, alone=True)
    assert alone.outcome == "passed" or not verdict.expected, f"with only={patch.id!r}: {alone.traceback}"
