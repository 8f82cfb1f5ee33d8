"""Exclusive use of torch's default dtype, the one piece of state that cannot be replaced for a single thread."""

from __future__ import annotations

import os
import sys
import threading
from typing import Any

import torch

# How long a holder must stand in one wait before it is taken to wait for the thread that wants the lock.
_PATIENCE_SECONDS = 1.0
_WAITS = frozenset({"acquire", "wait", "sleep", "select"})

_mutex = threading.RLock()
_holders: list[DefaultDtypeLock] = []  # the last one has the lock, and the others wait for it or are around it


class DefaultDtypeLock:
    """While one thread holds it no other does. A holder that fails, or `restores`, leaves the dtype as it found it."""

    thread: int

    def __init__(self, *, restores: bool = False) -> None:
        self.restores = restores

    def acquire(self) -> None:
        """Call this inside the `try` that releases it: then no interrupt can come between the two."""
        waiting = None
        while True:
            with _mutex:
                if self in _holders:
                    return
                holder = _holders[-1] if _holders else None
                if holder is None or holder is waiting or holder.thread == threading.get_ident():
                    self.thread, self.dtype = threading.get_ident(), torch.get_default_dtype()
                    self.released = threading.Event()
                    _holders.append(self)
                    return
            before = _wait_of(holder.thread)
            if not holder.released.wait(_PATIENCE_SECONDS) and before and before == _wait_of(holder.thread):
                waiting = holder  # a constructor that has handed a load to a pool, say

    def release(self, *, has_failed: bool = False) -> None:
        with _mutex:
            if self not in _holders:
                return
            if later := _holders[_holders.index(self) + 1 :]:
                later[0].dtype, later[0].restores = self.dtype, True  # it has seen our dtype as the default
            elif has_failed or self.restores:
                torch._C._set_default_dtype(self.dtype)
            _holders.remove(self)
            self.released.set()

    def around(self, function: Any, *args: Any, **kwargs: Any) -> Any:
        """Call a function with the lock held."""
        try:
            self.acquire()
            result = function(*args, **kwargs)
            self.release()
            return result
        finally:
            self.release(has_failed=True)


def _wait_of(thread: int) -> tuple[int, int] | None:
    """Names the wait that a thread stands in, or is None if it is at work. A thread that is gone waits for ever."""
    frame = sys._current_frames().get(thread)
    if frame is None:
        return 0, 0
    is_waiting = frame.f_globals is vars(threading) or not _WAITS.isdisjoint(frame.f_code.co_names)
    return (id(frame.f_code), frame.f_lasti) if is_waiting else None


def _release_for_other_threads() -> None:
    global _mutex
    _mutex = threading.RLock()
    for holder in [holder for holder in reversed(_holders) if holder.thread != threading.get_ident()]:
        holder.released = threading.Event()  # the lock inside the old one may be held
        holder.release(has_failed=True)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_release_for_other_threads)
