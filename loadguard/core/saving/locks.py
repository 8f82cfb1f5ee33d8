"""Locks on folders. They leave no file, and the kernel frees those of a process that is killed."""

from __future__ import annotations

import os
import sys
import threading
import time

_POLL_SECONDS = 0.002
_FOREIGN_POLLS = 250

_open: set[FolderLock] = set()


class FolderLock:
    """Raises OSError where a folder cannot be locked.

    It is taken as an exclusive lock and then held as a shared one. That tells it from the lock of a program such as
    `flock folder python train.py`, which would never be released.
    """

    def __init__(self, folder: str) -> None:
        if sys.platform == "win32":
            raise OSError("folders cannot be locked")
        self._folder = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
        self._key = threading.get_ident(), (status := os.fstat(self._folder)).st_dev, status.st_ino
        self._is_held = False
        _open.add(self)

    def acquire(self) -> bool:
        """False if it is taken."""
        self._is_held = self._flock("LOCK_EX")
        if self._is_held:
            self._flock("LOCK_SH")
        return self._is_held

    def wait(self) -> None:
        """Until it is acquired, or it is clear that its holder is waiting for us."""
        foreign = 0
        while not self.acquire() and foreign < _FOREIGN_POLLS:
            if any(other._is_held and other._key == self._key for other in list(_open)):
                return  # a signal handler is saving, while its own thread holds the lock
            foreign = 0 if self._flock("LOCK_SH") else foreign + 1
            self._flock("LOCK_UN")
            time.sleep(_POLL_SECONDS * (1 + os.urandom(1)[0] / 256))  # two that wait must not stay in step

    def close(self) -> None:
        if self in _open:
            _open.discard(self)
            os.close(self._folder)

    def _flock(self, operation: str) -> bool:
        import fcntl

        try:
            fcntl.flock(self._folder, getattr(fcntl, operation) | fcntl.LOCK_NB)
        except BlockingIOError:
            return False
        return True


def _leave_to_the_parent() -> None:
    """Or a worker that is forked during a save would hold its locks for as long as it lives."""
    for lock in list(_open):
        lock.close()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_leave_to_the_parent)
