"""What loadguard tells its users: findings, reports, the error and the repair log."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

NAMES_SHOWN = 5

# Repairs of these kinds go beyond an exact restoration, so they are logged as warnings.
INEXACT_REPAIRS = frozenset({"renamed", "drawn", "untied", "scaled"})


class Finding(NamedTuple):
    """One thing about one tensor, key, module or file."""

    kind: str
    name: str
    cause: str
    remedy: str = ""
    where: str = ""  # the model class, pipeline component or file


repair_listeners: list[Callable[[tuple[Finding, ...]], None]] = []  # told of each load, whatever logging is set to
to_empty_listeners: list[Callable[[Any, Sequence[Finding]], None]] = []  # told of the model too, after `to_empty`


def printable(text: str) -> str:
    """Escape control characters, so that a name from a file cannot forge a line or drive the terminal."""
    return text if text.isprintable() else "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def describe(findings: Iterable[Finding]) -> list[str]:
    """One line per cause, with the first few names and a count."""
    groups: dict[tuple[str, str, str], list[str]] = {}
    for finding in findings:
        groups.setdefault((finding.where, finding.cause, finding.remedy), []).append(finding.name)
    lines = []
    for (where, cause, remedy), names in groups.items():
        shown = ", ".join(names[:NAMES_SHOWN])
        if len(names) > NAMES_SHOWN:
            shown += f" and {len(names) - NAMES_SHOWN} more ({len(names)} in all)"
        line = ": ".join(part for part in (where, shown, cause) if part)
        lines.append(printable(f"{line}. {remedy}" if remedy else line))
    return lines


class Report:
    """The result of a check. It is `ok`, and true, when there are no findings."""

    def __init__(self, findings: Iterable[Finding] = ()) -> None:
        self.findings = list(findings)

    @property
    def ok(self) -> bool:
        return not self.findings

    def __bool__(self) -> bool:
        return self.ok

    def __str__(self) -> str:
        return "\n".join(describe(self.findings)) or "ok: no findings"

    def __repr__(self) -> str:
        return f"<Report: {self}>"


class LoadError(RuntimeError):
    """A load that cannot be made right. `findings` lists every tensor concerned."""

    def __init__(self, findings: Iterable[Finding] | str = (), advice: str = "") -> None:
        # DataLoader and torch.distributed rebuild a worker's exception from its message.
        self.findings = [] if isinstance(findings, str) else list(findings)
        self.advice = advice
        lines = [findings] if isinstance(findings, str) else describe(self.findings)
        self.args = ("\n".join([*lines, advice] if advice else lines),)

    def __str__(self) -> str:
        return str(self.args[0])

    def __reduce__(self) -> tuple[Any, ...]:
        return LoadError, (self.findings or str(self), self.advice)


def load_error_like(original: BaseException, findings: Iterable[Finding], advice: str = "") -> LoadError:
    """A LoadError that the handlers written for `original` still catch."""
    error_type = type("LoadError", (LoadError, type(original)), {"__module__": LoadError.__module__})
    error: LoadError = error_type(findings, advice)
    return error


def log_repairs(repairs: Sequence[Finding]) -> None:
    """Write the one log line of a load. Handlers find the whole list in `record.repairs`."""
    if not repairs:
        return
    for listener in list(repair_listeners):
        listener(tuple(repairs))
    import logging

    logger = logging.getLogger("loadguard")
    level = logging.WARNING if any(repair.kind in INEXACT_REPAIRS for repair in repairs) else logging.INFO
    if logger.isEnabledFor(level):
        logger.log(level, "%s", "; ".join(describe(repairs)), extra={"repairs": tuple(repairs)})
