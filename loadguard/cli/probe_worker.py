"""Running reproductions in one other process, which imports the libraries once and may crash or hang."""

from __future__ import annotations

import contextlib
import importlib
import importlib.util
import multiprocessing
import os
import tempfile
import traceback
from pathlib import Path
from typing import Any, NamedTuple

import loadguard
from loadguard.cli.output import summary_of
from loadguard.reproductions import CannotRun

_SECONDS_TO_EXIT = 10


class Attempt(NamedTuple):
    outcome: str  # passed, failed or could not run
    detail: str = ""
    traceback: str = ""
    status: str = ""  # of the patch, afterwards
    others: tuple[str, ...] = ()  # the patches that have failed or were displaced, each with the cause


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
        if self.process is not None:
            self.connection.close()  # a worker that is killed leaks its semaphores, and Python warns of that
            self.process.join(_SECONDS_TO_EXIT)
        self._stop()
        self.scratch.cleanup()

    def attempt(self, reproduction: str, patch_id: str, *, patched: bool, alone: bool = False) -> Attempt:
        """Run the module named `reproduction` with every patch on, with all but `patch_id`, or with that `alone`."""
        if self.process is None:
            self._start()
        try:
            selection = {"only": patch_id} if alone else {"skip": () if patched else patch_id}
            self.connection.send((reproduction, patch_id, selection, Path(tempfile.mkdtemp(dir=self.scratch.name))))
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
    with contextlib.suppress(EOFError):
        # As in a user's program: install first, and let a library be the one to import torch.
        loadguard.install()
        for name in filter(importlib.util.find_spec, ("transformers", "diffusers")):
            with contextlib.suppress(ImportError):
                importlib.import_module(name)
        at_import = _broken_patches()
        while True:
            attempt = _attempt(*connection.recv())
            connection.send(attempt._replace(others=(*at_import, *_broken_patches())))


def _broken_patches() -> list[str]:
    states = loadguard.status().items()
    return [f"{name} {state}: {state.detail}" for name, state in states if state in ("failed", "displaced")]


def _attempt(reproduction: str, patch_id: str, selection: dict[str, Any], folder: Path) -> Attempt:
    try:
        from loadguard.cli.uninitialised import visible_uninitialised_memory

        loadguard.uninstall()
        loadguard.install(**selection)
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
