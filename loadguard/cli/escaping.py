"""Libraries log a checkpoint's keys and model type as they are. Those must reach the terminal as text."""

from __future__ import annotations

import contextlib
import io
import re
import sys
import warnings
from collections.abc import Iterator
from typing import Any

from loadguard.report import printable

_BOLD_TITLE = re.compile(r"\A\x1b\[1m([\w ]+)\x1b\[0m")  # transformers 5 starts its report so, on any stream


def _escaped(text: str) -> str:
    return "\n".join(printable(line.expandtabs()) for line in text.split("\n"))


class _ToStandardError(io.TextIOBase):
    """Not a terminal, so transformers adds no colours of its own."""

    encoding = "utf-8"

    def write(self, text: str) -> int:
        sys.stderr.write(_escaped(text))
        return len(text)

    def fileno(self) -> int:
        return sys.stderr.fileno()


@contextlib.contextmanager
def escaped_libraries() -> Iterator[None]:
    """Escapes log records and warnings, and moves what a model's own code prints to standard error."""
    import logging

    make_record, format_warning = logging.getLogRecordFactory(), warnings.formatwarning

    def escaped_record(*args: Any, **kwargs: Any) -> logging.LogRecord:
        record = make_record(*args, **kwargs)
        with contextlib.suppress(TypeError, ValueError):  # logging reports a broken format itself
            record.msg, record.args = _escaped(_BOLD_TITLE.sub(r"\1", record.getMessage())), ()
        if record.exc_info:
            record.exc_text = _escaped(logging.Formatter().formatException(record.exc_info))
        return record

    logging.setLogRecordFactory(escaped_record)
    warnings.formatwarning = lambda *args, **kwargs: _escaped(format_warning(*args, **kwargs))
    try:
        with contextlib.redirect_stdout(_ToStandardError()):
            yield
    finally:
        logging.setLogRecordFactory(make_record)
        warnings.formatwarning = format_warning
