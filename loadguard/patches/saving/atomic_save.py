"""The library writes into a staging folder, whose files then replace the older save all at once."""

from __future__ import annotations

import contextlib
import errno
import logging
import math
import os
import shutil
from collections.abc import Collection, Iterator
from contextvars import ContextVar
from typing import Any

import torch

from loadguard.core.saving import first_save, weight_files
from loadguard.core.saving.staging import Staging, is_staged
from loadguard.gates import is_on
from loadguard.patches.arguments import Args, Function, Kwargs, named


class _Save:
    def __init__(self, owner: Any, staging: Staging, folder: str, *, is_main: bool, is_kept: bool) -> None:
        self.owner, self.staging, self.folder, self.is_main, self.is_kept = owner, staging, folder, is_main, is_kept
        self.has_all_weights = False
        self.published: list[str] = []

    def publish(self) -> None:
        if self.is_kept and self.staging.is_open:
            self.published += self.staging.publish(removes_older=self.is_main)


_running: ContextVar[_Save | None] = ContextVar("loadguard.save", default=None)


def rank() -> int | None:
    """None unless this process is one of several."""
    distributed = torch.distributed
    is_one_of_many = distributed.is_available() and distributed.is_initialized() and distributed.get_world_size() > 1
    return distributed.get_rank() if is_one_of_many else None


def has_nothing_to_save(arguments: Kwargs) -> bool:
    """FSDP gives every rank but the first an empty state dict, whose file would replace the real one."""
    given, is_other = arguments.get("state_dict"), rank() or not arguments.get("is_main_process", True)
    return bool(given is not None and not given and is_other and is_on("atomic-save"))


def save(
    wrapped: Function,
    owner: Any,
    arguments: Kwargs,
    *,
    subfolders: Collection[str] = (),
    updated: Collection[str] = (),
    is_kept: bool = True,
) -> Any:
    """`updated` are files that the library reads and writes back. What is not `is_kept` never reaches the folder."""
    folder = os.fspath(arguments["save_directory"])
    if is_staged(folder) or (is_kept and not is_on("atomic-save")):
        return wrapped(**arguments)
    if not os.path.isdir(folder):
        with contextlib.suppress(OSError):  # the library will meet it again
            os.makedirs(folder, exist_ok=True)
    is_main = arguments.get("is_main_process", True)
    if is_kept and rank() is None:
        with first_save.claimed(folder, subfolders) as is_first:
            if is_first:
                return wrapped(**arguments)
    elif is_kept and not first_save.holds_a_model(folder, subfolders):
        return wrapped(**arguments)  # the ranks write the same files, and each would need the disk for a copy
    elif is_kept and not is_main and os.path.isfile(os.path.join(folder, "config.json")):
        # This rank writes weights all the same, and may be the first to publish. They need their own config.
        arguments, is_main = {**arguments, "is_main_process": True}, True
    if (staging := _staging_in(folder, subfolders)) is None:
        return in_place(wrapped, arguments, subfolders)
    with contextlib.closing(staging):
        for name in updated:
            with contextlib.suppress(FileNotFoundError):
                shutil.copyfile(os.path.join(folder, name), os.path.join(staging.path, name))
        return _write(wrapped, arguments, _Save(owner, staging, folder, is_main=is_main, is_kept=is_kept))


def _staging_in(folder: str, subfolders: Collection[str]) -> Staging | None:
    try:
        return Staging(folder, subfolders)
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT):
            raise  # a save in place would destroy the old model, and then fail too
        return None


def _write(wrapped: Function, arguments: Kwargs, running: _Save) -> Any:
    arguments = {**arguments, "save_directory": running.staging.path}
    if arguments.get("push_to_hub"):
        arguments.setdefault("repo_id", running.folder.split(os.sep)[-1])
    token = _running.set(running)
    try:
        with _logged_as(running.staging.path, running.folder):
            result = wrapped(**arguments)
    except BaseException:
        if running.has_all_weights:
            running.publish()
        raise
    finally:
        _running.reset(token)
    running.publish()
    return result


def in_place(wrapped: Function, arguments: Kwargs, subfolders: Collection[str] = ()) -> Any:
    """The library's own save, after which the older weights go."""
    folder = os.fspath(arguments["save_directory"])
    if not is_on("atomic-save") or not arguments.get("is_main_process", True):
        return wrapped(**arguments)
    before = {path: _weights_in(path) for path in (folder, *(os.path.join(folder, name) for name in subfolders))}
    result = wrapped(**arguments)
    for path, old in before.items():
        changed = [name for name, stamp in _weights_in(path).items() if old.get(name) != stamp]
        with contextlib.suppress(OSError, ValueError):  # a bucket may forbid it, or another rank be writing the index
            entries = [os.path.join(path, name) for name in changed if weight_files.is_entry(name)]
            files = [file for entry in entries for file in (entry, *weight_files.files_behind(entry))]
            if all(map(os.path.isfile, files)):
                for name in weight_files.superseded(path, path, set(map(os.path.basename, files))):
                    os.unlink(os.path.join(path, name))
    return result


def _weights_in(folder: str) -> dict[str, tuple[int, ...]]:
    stamps: dict[str, tuple[int, ...]] = {}
    with contextlib.suppress(OSError):
        for name in filter(weight_files.parse, os.listdir(folder)):
            stamps[name] = (status := os.lstat(os.path.join(folder, name))).st_ino, status.st_mtime_ns, status.st_size
    return stamps


@contextlib.contextmanager
def _logged_as(staging: str, folder: str) -> Iterator[None]:
    """The libraries log where each file is saved."""

    def rename(record: logging.LogRecord) -> bool:
        if isinstance(record.msg, str):
            record.msg = record.msg.replace(staging, folder.rstrip(os.sep))
        return True

    loggers = [logging.root.manager.loggerDict.get(name) for name in ("transformers", "diffusers")]
    verbose = [logger for logger in loggers if isinstance(logger, logging.Logger) and logger.isEnabledFor(logging.INFO)]
    with contextlib.ExitStack() as steps:
        for handler in {handler for logger in verbose for handler in (*logger.handlers, *logging.root.handlers)}:
            handler.addFilter(rename)
            steps.callback(handler.removeFilter, rename)
        yield


def model_card(wrapped: Function, _: None, args: Args, kwargs: Kwargs) -> Any:
    """`push_to_hub=True` turns to the network. If that fails, the model is saved all the same."""
    if (running := _running.get()) is not None:
        running.has_all_weights = True
    return wrapped(*args, **kwargs)


def upload(wrapped: Function, _: Any, args: Args, kwargs: Kwargs) -> Any:
    """The upload reads the real folder, with nothing of ours in it."""
    running, arguments = _running.get(), named(wrapped, args, kwargs)
    if running is None or arguments.get("working_dir") != running.staging.path:
        return wrapped(*args, **kwargs)
    running.has_all_weights = False
    running.publish()
    running.staging.close()
    arguments["working_dir"] = running.folder
    if "files_timestamps" in arguments:  # transformers uploads what is newer than these
        written = {name.split(os.sep)[0] for name in running.published}
        arguments["files_timestamps"] = dict.fromkeys(set(os.listdir(running.folder)) - written, math.inf)
    return wrapped(**arguments)


def barrier(wrapped: Function, model: Any, args: Args, kwargs: Kwargs) -> Any:
    """The other ranks may read the folder as soon as they are past this."""
    running = _running.get()
    if running is not None and running.owner is model and rank() is not None:
        running.publish()
        running.staging.close()
    return wrapped(*args, **kwargs)
