"""The hidden folder that a save is written to before its files are published, and what a killed save leaves."""

from __future__ import annotations

import contextlib
import functools
import os
import re
import time
import zlib
from collections.abc import Collection, Iterator
from os.path import join

from loadguard.core.saving.locks import FolderLock
from loadguard.core.saving.publish import Publication
from loadguard.core.saving.switch import Switch
from loadguard.core.saving.trees import files_in, remove_tree

PREFIX = ".loadguard-save-"
_NAME = re.compile(re.escape(PREFIX) + r"(?P<host>[0-9a-f]{8})-[0-9a-f]{12}")
_IDLE_SECONDS = 600  # a network file system shows the lock of a folder only on the host that holds it


def is_staged(folder: str) -> bool:
    return _NAME.search(folder) is not None


class Staging:
    """Raises OSError, with nothing changed, if `folder` has no renames or locks or cannot take a new entry.

    `subfolders` are those that the save is going to write.
    """

    def __init__(self, folder: str, subfolders: Collection[str] = ()) -> None:
        self.folder = os.path.realpath(folder)
        self.path = join(self.folder, f"{PREFIX}{_host()}-{os.urandom(6).hex()}")
        self._publication: Publication | None = None
        existing = [path for name in subfolders if os.path.isdir(path := join(self.folder, name))]
        if any(os.stat(path).st_dev != os.stat(self.folder).st_dev for path in existing):
            raise OSError("a subfolder is on another file system")
        for path in (self.folder, *existing):
            clear_leftovers(path)
        try:
            self._lock = self._make()
        except BaseException:
            for path in (f"{self.path}.trial", self.path):
                with contextlib.suppress(OSError):
                    os.rmdir(path)
            raise
        self.is_open = True

    def _make(self) -> FolderLock:
        """No file is made before a rename has worked: a bucket may not let us delete it."""
        for _ in range(3):  # until it is locked, another save takes it for a leftover
            with contextlib.suppress(FileNotFoundError), contextlib.ExitStack() as steps:
                os.mkdir(f"{self.path}.trial")
                os.rename(f"{self.path}.trial", self.path)
                lock = steps.enter_context(contextlib.closing(FolderLock(self.path)))
                lock.wait()
                if os.path.isdir(self.path):
                    steps.pop_all()
                    return lock
        raise OSError("the staging folder does not last")

    def publish(self, *, removes_older: bool = True) -> list[str]:
        """Move what has been written so far into the folder, and return the names."""
        with _alone_in(self.folder):
            self._publication = Publication(self.folder, self.path, removes_older=removes_older)
            self._publication.carry_out()
        return self._publication.written

    def close(self) -> None:
        """Drop what was not published. If that fails, the next save clears it."""
        if not self.is_open:
            return
        self.is_open = False
        self._lock.close()
        if self._publication is None or not self._publication.needs_new_files:
            with contextlib.suppress(OSError):
                remove_tree(self.path)


def clear_leftovers(folder: str) -> None:
    """Finish or undo the saves whose process is gone."""
    found = {match[0]: match["host"] for match in map(_NAME.match, os.listdir(folder)) if match}
    for name, host in found.items():
        folder = os.path.realpath(folder)
        path = join(folder, name)
        with contextlib.suppress(OSError), contextlib.ExitStack() as steps:  # it may be another user's
            if host != _host() and time.time() - _last_write(path) < _IDLE_SECONDS:
                continue
            if os.path.isdir(f"{path}.trial"):
                os.rmdir(f"{path}.trial")
            elif not os.path.isdir(path):
                remove_tree(f"{path}.old")
            elif steps.enter_context(contextlib.closing(FolderLock(path))).acquire():
                if os.path.lexists((switch := Switch(folder, path)).current):
                    steps.enter_context(_alone_in(folder))
                switch.settle()
                remove_tree(path)


def _last_write(path: str) -> float:
    files = [join(path, name) for name in files_in(path)] if os.path.isdir(path) else []
    paths = filter(os.path.lexists, (path, f"{path}.trial", *files))
    return max((os.lstat(path).st_mtime for path in paths), default=0.0)


@functools.cache
def _host() -> str:
    import platform

    return f"{zlib.crc32(os.fsencode(platform.node())):08x}"


@contextlib.contextmanager
def _alone_in(folder: str) -> Iterator[None]:
    """Saves write side by side, and publish in turn."""
    with contextlib.closing(FolderLock(folder)) as lock:
        lock.wait()
        yield
