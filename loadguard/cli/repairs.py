"""Collecting the repairs that the patches log."""

from __future__ import annotations

import contextlib
import logging
from collections.abc import Iterator

from loadguard.report import Finding


class _Collector(logging.Handler):
    def __init__(self) -> None:
        super().__init__()
        self.repairs: list[Finding] = []

    def emit(self, record: logging.LogRecord) -> None:
        self.repairs.extend(getattr(record, "repairs", ()))


@contextlib.contextmanager
def collected_repairs() -> Iterator[list[Finding]]:
    """A list that grows by every repair made inside the block, however logging was configured before it."""
    logger, collector = logging.getLogger("loadguard"), _Collector()
    level, disabled = logger.level, logger.disabled
    logger.setLevel(min(logger.getEffectiveLevel(), logging.INFO) or logging.DEBUG)
    logger.disabled = False
    logger.addHandler(collector)
    try:
        yield collector.repairs
    finally:
        logger.removeHandler(collector)
        logger.setLevel(level)
        logger.disabled = disabled
