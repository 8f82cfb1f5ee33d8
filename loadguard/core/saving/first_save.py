"""A folder that holds no model has nothing to lose, so the library writes to it directly."""

from __future__ import annotations

import contextlib
import os
import re
import time
from collections.abc import Collection, Iterator

from loadguard.core.saving import weight_files
from loadguard.core.saving.locks import FolderLock
from loadguard.core.saving.staging import PREFIX

_SAFETENSORS_TEMPORARY = re.compile(r"\.tmp[A-Za-z0-9]{6}")
_STILL_SECONDS = 1.0


def _entries(folder: str, subfolders: Collection[str]) -> list[os.DirEntry[str]]:
    with os.scandir(folder) as listing:
        found = list(listing)
    return found + [inner for e in found if e.name in subfolders and e.is_dir() for inner in _entries(e.path, ())]


def holds_a_model(folder: str, subfolders: Collection[str]) -> bool:
    try:
        return any(weight_files.is_entry(entry.name) for entry in _entries(folder, subfolders))
    except OSError:
        return False


@contextlib.contextmanager
def claimed(folder: str, subfolders: Collection[str]) -> Iterator[bool]:
    """Yields whether this is the first save. If it is, another that starts meanwhile is published after it."""
    with contextlib.ExitStack() as steps:
        try:
            entries = _entries(folder, subfolders)
            is_first = False
            if not any(weight_files.is_entry(entry.name) for entry in entries):
                lock = steps.enter_context(contextlib.closing(FolderLock(folder)))
                if lock.acquire():
                    entries = _entries(folder, subfolders)
                    _clear_temporaries(entries)
                    is_first = not any(map(_needs_care, entries))
        except OSError:
            is_first = False
        if not is_first:
            steps.close()
        yield is_first


def _needs_care(entry: os.DirEntry[str]) -> bool:
    """Part of a save, perhaps of a model in a format that is unknown here, or a link into a cache."""
    name = entry.name
    is_saved = name in ("config.json", "adapter_config.json") or weight_files.is_entry(name) or weight_files.parse(name)
    return bool(is_saved) or name.startswith(PREFIX) or entry.is_symlink()


def _clear_temporaries(entries: list[os.DirEntry[str]]) -> None:
    """safetensors leaves one if it is killed. That was in a first save if what precedes the weights is there."""
    begun = any(entry.name in ("config.json", "README.md") for entry in entries)
    for entry in entries if begun else ():
        if _SAFETENSORS_TEMPORARY.fullmatch(entry.name) and entry.is_file(follow_symlinks=False):
            with contextlib.suppress(OSError):
                written = os.stat(entry.path).st_mtime
                time.sleep(min(max(written + _STILL_SECONDS - time.time(), 0), _STILL_SECONDS))
                if os.stat(entry.path).st_mtime == written:
                    os.unlink(entry.path)
