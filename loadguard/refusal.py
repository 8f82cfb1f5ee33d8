"""Refusing a load, unless the caller has allowed the tensors or keys in question."""

from __future__ import annotations

import contextlib
import os
import re
import warnings
from collections.abc import Iterable, Iterator, Sequence
from contextvars import ContextVar
from fnmatch import fnmatchcase

from loadguard.report import Finding, LoadError, describe, load_error_like

EVERYTHING = "*"
_PATTERNS_SHOWN = 3

_allowed: ContextVar[tuple[str, ...]] = ContextVar("loadguard.allow", default=())


@contextlib.contextmanager
def allow(*patterns: str) -> Iterator[None]:
    """Accept loads in which these tensors or keys are missing or unused. `*` stands for any text.

    `allow("*")` turns every refusal into a warning. It holds for the calling thread or task, and for the later forward
    passes of a model that was loaded under it.
    """
    if not patterns or not all(isinstance(pattern, str) for pattern in patterns):
        raise TypeError('allow() takes one or more strings, such as allow("encoder.*", "head.weight")')
    token = _allowed.set(_allowed.get() + patterns)
    try:
        yield
    finally:
        _allowed.reset(token)


def allowed_patterns() -> tuple[str, ...]:
    return (*_allowed.get(), *re.findall(r"[^\s,]+", os.environ.get("LOADGUARD_ALLOW", "")))


def matches(name: str, patterns: Iterable[str]) -> bool:
    return any(fnmatchcase(name, re.sub(r"[\[?]", r"[\g<0>]", pattern)) for pattern in patterns)


def is_named(name: str, patterns: Iterable[str]) -> bool:
    """Whether it is accepted in silence. What only "*" covers is still a fault, and gets a warning."""
    return matches(name, (pattern for pattern in patterns if pattern != EVERYTHING))


def refuse(
    findings: Iterable[Finding],
    also_allowed: Sequence[str] = (),
    like: BaseException | None = None,
    *,
    fails_anyway: bool = False,
) -> None:
    """Raise a LoadError for the findings that are not allowed. If this returns, go on as the library would.

    With `like`, the library's own error, the LoadError is of that type too. If the library `fails_anyway`, the error
    does not suggest `allow`.
    """
    found, patterns = list(findings), (*allowed_patterns(), *also_allowed)
    if not (refused := [finding for finding in found if not is_named(finding.name, patterns)]):
        return
    if EVERYTHING in patterns:
        warnings.warn("\n".join(describe(refused)), RuntimeWarning, stacklevel=2)
        return
    call = f"loadguard.allow({', '.join(map(repr, covering(refused)))})"
    advice = "" if fails_anyway else f"To accept this, use `with {call}:`."
    if like is None:
        raise LoadError(refused, advice)
    raise load_error_like(like, refused, advice) from like


def covering(findings: Iterable[Finding]) -> list[str]:
    """A few patterns, as narrow as that number permits, that match every name."""
    names = list(dict.fromkeys(finding.name for finding in findings))
    patterns = [EVERYTHING]
    for depth in range(1, 16):
        parts = (name.split(".", depth) for name in names)
        finer = list(dict.fromkeys(".".join([*each[:depth], "*"] if len(each) > depth else each) for each in parts))
        if depth > 1 and len(finer) > _PATTERNS_SHOWN:
            break
        patterns = finer
    return patterns
