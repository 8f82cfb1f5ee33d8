"""Results go to standard output and everything else to standard error. Control characters are escaped in both."""

from __future__ import annotations

import contextlib
import json
import sys
import threading
import time
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, TextIO

from loadguard.report import printable

PROGRESS_INTERVAL_SECONDS = 2.0
WAITING_INTERVAL_SECONDS = 10.0


def show(*lines: str) -> None:
    _write(lines, sys.stdout)


def say(*lines: str) -> None:
    _write(lines, sys.stderr)


def say_traceback(error: BaseException) -> None:
    import traceback

    say(*"".join(traceback.format_exception(error)).rstrip().split("\n"))


def show_json(result: dict[str, Any]) -> None:
    print(json.dumps(result, indent=2))


def show_table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    cells = [[printable(cell) for cell in row] for row in (header, *rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    show(*("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells), "")


def counted(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"


def summary_of(error: BaseException) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split())}"


def _write(lines: Iterable[str], stream: TextIO) -> None:
    # A name that a Windows pipe cannot encode must not end the command.
    encoding = stream.encoding or "utf-8"
    for line in lines:
        print(printable(line).encode(encoding, "backslashreplace").decode(encoding), file=stream)


class Progress:
    """Whole lines, which a CI log can hold, and none for a job that is soon over."""

    def __init__(self, task: str, total: int) -> None:
        self.task, self.total, self.done = task, total, 0
        self.last_shown = time.monotonic()

    def advance(self, amount: int) -> None:
        self.done += amount
        if time.monotonic() - self.last_shown >= PROGRESS_INTERVAL_SECONDS:
            self.last_shown = time.monotonic()
            say(f"{self.task}: {self.done / max(self.total, 1):.0%}")


@contextlib.contextmanager
def working(task: str) -> Iterator[None]:
    """Shows that a job of unknown length is alive, once it has taken long."""
    start, is_over = time.monotonic(), threading.Event()

    def report() -> None:
        while not is_over.wait(WAITING_INTERVAL_SECONDS):
            say(f"{task}: {time.monotonic() - start:.0f} s")

    thread = threading.Thread(target=report, daemon=True)
    thread.start()
    try:
        yield
    finally:
        is_over.set()
        thread.join()
