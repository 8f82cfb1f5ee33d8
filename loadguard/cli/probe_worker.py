"""Running reproductions in one other process, which imports the libraries once and may crash or hang."""

from __future__ import annotations

import importlib
import multiprocessing
import os
import tempfile
import traceback
from pathlib import Path
from typing import Any, NamedTuple

import loadguard
from loadguard.cli.output import summary_of
from loadguard.reproductions import CannotRun


class Attempt(NamedTuple):
    outcome: str  # passed, failed or could not run
    detail: str = ""
    traceback: str = ""
    status: str = ""  # of the patch, afterwards


class Worker:
    """Starts at the first attempt, and again after a crash or a hang."""

    def __init__(self, timeout: float) -> None:
        self.timeout = timeout
        self.process: Any = None

    def __enter__(self) -> Worker:
        # The folder is the parent's, so that it is removed after a crash too.
        self.scratch = tempfile.TemporaryDirectory(prefix="loadguard-probe-", ignore_cleanup_errors=True)
        return self

    def __exit__(self, *exception: object) -> None:
        self._stop()
        self.scratch.cleanup()

    def attempt(self, reproduction: str, patch_id: str, *, patched: bool) -> Attempt:
        """Run the module named `reproduction` with every patch on, or with all but `patch_id`."""
        if self.process is None:
            self._start()
        try:
            self.connection.send((reproduction, patch_id, patched, Path(tempfile.mkdtemp(dir=self.scratch.name))))
            if self.connection.poll(self.timeout):
                result: Attempt = self.connection.recv()
                return result
            detail = f"no answer within {self.timeout:g} s"
        except (EOFError, ConnectionError):
            self.process.join(self.timeout)
            detail = f"the process died with status {self.process.exitcode}"
        self._stop()
        return Attempt("failed", detail)

    def _start(self) -> None:
        context = multiprocessing.get_context("spawn")
        self.connection, far_end = context.Pipe()
        self.process = context.Process(target=_serve, args=(far_end, self.scratch.name))
        self.process.start()
        far_end.close()

    def _stop(self) -> None:
        if self.process is not None:
            self.process.kill()
            self.process.join()
            self.connection.close()
            self.process = None


def _serve(connection: Any, scratch: str) -> None:
    os.environ.update(HF_HUB_OFFLINE="1", TRANSFORMERS_OFFLINE="1", HF_MODULES_CACHE=os.path.join(scratch, "modules"))
    silence = os.open(os.devnull, os.O_WRONLY)
    os.dup2(silence, 1)
    os.dup2(silence, 2)
    while True:
        connection.send(_attempt(*connection.recv()))


def _attempt(reproduction: str, patch_id: str, patched: bool, folder: Path) -> Attempt:
    try:
        from loadguard.cli.uninitialised import visible_uninitialised_memory

        loadguard.uninstall()
        loadguard.install(skip=() if patched else patch_id)
        with visible_uninitialised_memory():
            importlib.import_module(reproduction).reproduce(folder)
        result = Attempt("passed")
    except Exception as error:  # noqa: BLE001  A fault may show as any error.
        result = Attempt(
            "could not run" if _is_obstacle(error) else "failed", summary_of(error), traceback.format_exc()
        )
    state = loadguard.status()[patch_id]
    return result._replace(status=f"{state}: {state.detail}" if state.detail else str(state))


def _is_obstacle(error: Exception) -> bool:
    lacks_library = isinstance(error, ModuleNotFoundError) and not (error.name or "").startswith("loadguard.")
    return lacks_library or isinstance(error, CannotRun)
