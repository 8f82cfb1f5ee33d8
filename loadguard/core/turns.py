"""Letting short loads take turns. This is for speed alone: the window is what makes loads in threads right.

A load that only maps its weights is all Python and tiny torch calls, each of which hands the interpreter to another
thread. Such loads finish much sooner one after another. A turn runs out, so downloads and long reads still overlap.
"""

from __future__ import annotations

import contextlib
import os
import threading
import time
from collections.abc import Iterator

_TURN_SECONDS = 0.1


class _Thread(threading.local):
    is_mine = False


class _Turns:
    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self.queue = threading.Lock()  # held by the thread that is next, so that only one wakes up
        self.over = threading.Event()
        self.deadline = 0.0


_thread = _Thread()
_turns = _Turns()


@contextlib.contextmanager
def turn() -> Iterator[None]:
    if _thread.is_mine:  # a component of a pipeline, or a backbone
        yield
        return
    over = threading.Event()
    try:
        _thread.is_mine = True
        with _turns.queue:
            _turns.over.wait(max(0.0, _turns.deadline - time.monotonic()))
            _turns.over, _turns.deadline = over, time.monotonic() + _TURN_SECONDS
        yield
    finally:
        _thread.is_mine = False
        over.set()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_turns.reset)
