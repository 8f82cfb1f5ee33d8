"""Exclusive use of torch's default dtype, the one piece of state that cannot be swapped for a single thread."""

from __future__ import annotations

import contextlib
import os
import threading
import weakref

import torch

from loadguard.core import swaps

# How long a thread that was started inside a window waits before it assumes that the window is waiting for it.
_PATIENCE_SECONDS = 1.0
_THREAD_START = (threading.Thread, "start")
_set_default_dtype = torch._C._set_default_dtype

_lock = threading.RLock()
_open: list[Window] = []
_started_in: weakref.WeakKeyDictionary[threading.Thread, Window] = weakref.WeakKeyDictionary()


class Window:
    """While it is open no other thread opens one. Closing it puts the default dtype back. Windows nest strictly."""

    def __init__(self) -> None:
        self.is_open = False

    def open(self) -> None:
        if self.is_open:
            return
        with contextlib.ExitStack() as undo:
            self._acquire(undo)
            self.thread = threading.get_ident()
            self.dtype = torch.get_default_dtype()
            self.for_helpers = threading.RLock()
            _open.append(self)
            undo.callback(self._leave)
            self.undo = undo.pop_all()
            self.is_open = True

    def close(self) -> None:
        if self.is_open:
            self.undo.close()

    def __enter__(self) -> None:
        self.open()

    def __exit__(self, *exception: object) -> None:
        self.close()

    @staticmethod
    def _acquire(undo: contextlib.ExitStack) -> None:
        if own_window() is not None:
            return
        parent = _started_in.get(threading.current_thread())
        if parent is not None and parent.is_open:
            if _lock.acquire(timeout=_PATIENCE_SECONDS):
                undo.callback(_lock.release)
                return
            undo.enter_context(parent.for_helpers)
            if parent.is_open:
                return
            undo.close()
        undo.enter_context(_lock)

    def _leave(self) -> None:
        with self.for_helpers:
            self.is_open = False
            _open.remove(self)
            if torch.get_default_dtype() != self.dtype:
                _set_default_dtype(self.dtype)


def own_window() -> Window | None:
    """The outermost window that this thread has open."""
    return next((window for window in tuple(_open) if window.thread == threading.get_ident()), None)


def lending_to_helpers() -> contextlib.AbstractContextManager[None]:
    """Let threads that this one starts borrow its window, so that a constructor can wait for a load of its own."""
    start = swaps.current(_THREAD_START)

    def start_helper(thread: threading.Thread) -> None:
        if (window := own_window()) is not None:
            _started_in[thread] = window
        start(thread)

    return swaps.swapped({_THREAD_START: start_helper})


def _close_other_threads_windows() -> None:
    global _lock
    others = [window for window in _open if window.thread != threading.get_ident()]
    if others:
        _set_default_dtype(others[0].dtype)
    for window in others:
        window.is_open = False
        _open.remove(window)
    if not _open:
        _lock = threading.RLock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_close_other_threads_windows)
