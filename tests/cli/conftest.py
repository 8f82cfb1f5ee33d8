import gc
import json
import os
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import pytest

import loadguard
from loadguard.cli.main import main


class Outcome(NamedTuple):
    status: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out)


@pytest.fixture
def cli(capsys, monkeypatch, tmp_path):
    """The command, in this process and in an empty folder."""
    gc.freeze()  # verify collects between two loads, and the libraries' own objects would make that slow
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("LOADGUARD_SKIP", raising=False)

    def call(*arguments):
        capsys.readouterr()
        status = main([str(argument) for argument in arguments])
        return Outcome(status, *capsys.readouterr())

    return call


@pytest.fixture
def python(tmp_path):
    """Another interpreter, which finds this loadguard whether or not it is installed."""
    search = [str(Path(loadguard.__file__).parents[1]), *filter(None, [os.environ.get("PYTHONPATH")])]

    def call(*arguments, **variables):
        environment = {**os.environ, "PYTHONPATH": os.pathsep.join(search), "LOADGUARD_SKIP": "", **variables}
        done = subprocess.run(
            [sys.executable, *arguments], cwd=tmp_path, env=environment, capture_output=True, text=True, timeout=300
        )
        return Outcome(done.returncode, done.stdout, done.stderr)

    return call
