"""The oracle is a real old release: its own models become remote code, and must give their outputs on this one."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

SCRIPT = Path(__file__).parents[3] / "benchmarks/legacy_models.py"
SAMPLE = ["llama", "mixtral", "gpt2", "t5", "bert"]
OLD = os.environ.get("OLD_TRANSFORMERS")


def run(*arguments, **environment):
    command = [sys.executable, SCRIPT, *arguments]
    return subprocess.run(command, env=os.environ | environment, capture_output=True, text=True, check=True).stdout


@pytest.mark.skipif(not OLD, reason="OLD_TRANSFORMERS names a folder with transformers 4; tox.ini sets it")
def test_models_of_the_old_release_give_their_outputs_and_tokens(tmp_path):
    assert run("make", tmp_path, *SAMPLE, PYTHONPATH=OLD) == ""
    report = run("check", *tmp_path.iterdir())
    assert report.endswith(f"{len(SAMPLE)} of {len(SAMPLE)} are right, 0 silently wrong\n"), report
