import pytest

from loadguard.catalogue import PATCHES, Patch, Target
from loadguard.cli import probe
from loadguard.cli.probe_worker import Attempt, Worker

PATCH = Patch("example", "a fault", {"transformers": ">=5"}, (Target("transformers.module", "function", "wrapper"),))
BY_SHAPE = PATCH._replace(targets=(PATCH.targets[0]._replace(optional=True),))


@pytest.mark.parametrize(
    ("patch", "version", "without", "with_patch", "status", "result", "problem"),
    [
        (PATCH, "5.0", "failed", "passed", "active", "repaired", ""),
        (PATCH, "4.0", "passed", "passed", "not needed", "not affected", ""),
        (PATCH, "5.0", "could not run", "could not run", "pending", "could not run", ""),
        (PATCH, "5.0", "failed", "failed", "active", "broken", "the fault is left"),
        (PATCH, "4.0", "failed", "failed", "not needed", "broken", "the fault is left"),
        (PATCH, "5.0", "passed", "failed", "active", "broken", "it fails only with the patch"),
        (PATCH, "5.0", "passed", "passed", "active", "not affected", "the gate says that these versions have"),
        (PATCH, "4.0", "failed", "passed", "not needed", "repaired", "the gate says that these versions lack"),
        (PATCH, "5.0", "passed", "passed", "failed: no such function", "not affected", "patch failed"),
        (BY_SHAPE, "5.0", "passed", "passed", "not needed", "not affected", ""),
        (BY_SHAPE, "5.0", "passed", "passed", "active", "not affected", "the gate says that these versions have"),
    ],
)
def test_verdicts(patch, version, without, with_patch, status, result, problem):
    verdict = probe.judge(patch, {"transformers": version}, Attempt(without), Attempt(with_patch, status=status))
    assert verdict.result == result
    assert verdict.problem.startswith(problem) and bool(verdict.problem) == bool(problem)


@pytest.mark.parametrize("outcome", ["passed", "could not run"])
def test_any_failed_patch_fails_the_probe(outcome):
    patched = Attempt(outcome, status="active", others=("load-threads failed: no such function",))
    verdict = probe.judge(PATCH, {"transformers": "5.0"}, Attempt("failed"), patched)
    assert verdict.problem == "patch load-threads failed: no such function"


def test_the_worker_reports_a_patch_that_broke_and_exits_by_itself(tmp_path, monkeypatch):
    pytest.importorskip("torch")
    (tmp_path / "displaces.py").write_text("import torch\ndef reproduce(folder): torch.nn.Module.to_empty = None")
    monkeypatch.syspath_prepend(tmp_path)
    with Worker(timeout=probe.TIMEOUT_SECONDS) as worker:
        assert worker.attempt("displaces", "meta-load", patched=True).others[0].startswith("to-empty displaced")
        process = worker.process
    assert process.exitcode == 0


REPRODUCTIONS = {
    "dies": "os._exit(3)",
    "hangs": "time.sleep(600)",
    "lacks": "import no_such_library",
    "cannot": "raise CannotRun('needs a GPU')",
    "wrong": "print('noise'); raise Wrong(loadguard.status()[{patch!r}])",
    "passes": "assert not os.listdir(folder) and os.environ['HF_HUB_OFFLINE']; (folder / 'used').touch()",
}


def test_the_worker_outlives_whatever_a_reproduction_does(tmp_path, monkeypatch, capfd):
    pytest.importorskip("torch")
    patch_id = next(iter(PATCHES))
    imports = "import os, time, loadguard\nfrom loadguard.reproductions import CannotRun, Wrong\n"
    for name, body in REPRODUCTIONS.items():
        (tmp_path / f"{name}.py").write_text(f"{imports}def reproduce(folder): {body.format(patch=patch_id)}")
    monkeypatch.syspath_prepend(tmp_path)
    with Worker(timeout=probe.TIMEOUT_SECONDS) as worker:

        def attempt(name):
            return worker.attempt(name, patch_id, patched=False)[:2]

        assert attempt("dies") == ("failed", "the process died with status 3")
        assert attempt("passes") == attempt("passes") == ("passed", "")
        assert attempt("wrong") == ("failed", "Wrong: skipped")
        assert attempt("lacks")[0] == attempt("cannot")[0] == "could not run"
        assert attempt("loadguard.reproductions.unwritten")[0] == "failed"
        worker.timeout = 0.2
        assert attempt("hangs") == ("failed", "no answer within 0.2 s")
        assert worker.process is None
    assert capfd.readouterr() == ("", "")


def test_a_fault_whose_patch_is_switched_off_fails_the_probe(cli, monkeypatch):
    versions = probe.installed_versions()
    if "torch" not in versions:
        pytest.skip("needs torch")
    patch = next(patch for patch in PATCHES.values() if patch.affects(versions))
    monkeypatch.setenv("LOADGUARD_SKIP", patch.id)
    outcome = cli("probe", patch.id.upper())
    assert outcome.status == 1
    assert f"{patch.id}  broken" in outcome.out and "the fault is left (patch skipped)" in outcome.out
    assert outcome.err == f"[1/1] {patch.id}\n"


@pytest.mark.parametrize(("arguments", "message"), [(["typo"], "unknown patch id"), (["--timeout=0"], "--timeout")])
def test_bad_usage(cli, arguments, message):
    outcome = cli("probe", *arguments)
    assert outcome.status == 2 and message in outcome.err
