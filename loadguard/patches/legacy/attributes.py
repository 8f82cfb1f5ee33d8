"""Class attributes that old code sees as they were, and everyone else as they are."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Iterable
from types import CodeType, FrameType, FunctionType
from typing import Any

import torch

from loadguard.patches.legacy import additions, callers
from loadguard.patches.legacy.additions import ABSENT


class Readers:
    """A set of functions, asked by frame."""

    def __init__(self) -> None:
        self._codes: dict[int, CodeType] = {}  # by identity: equal code may be another model's

    def add(self, codes: Iterable[CodeType]) -> None:
        self._codes.update((id(code), code) for code in codes)

    def has(self, function: Any) -> bool:
        return id(getattr(function, "__code__", None)) in self._codes

    def __contains__(self, frame: FrameType) -> bool:
        return id(frame.f_code) in self._codes


CUSTOM = Readers()  # the code of custom models and configs
OUTDATED = Readers()  # the part that cannot have been written for the running release

Rule = Callable[[FrameType | None, Any], bool]  # (who reads, what from). Under torch.compile there is no frame.


def would_fail(frame: FrameType | None, _: Any) -> bool:
    return frame is None or callers.needs_attribute(frame)


def _bound(attribute: Any, instance: Any, owner: Any) -> Any:
    if torch.compiler.is_compiling() and instance is not None and isinstance(attribute, FunctionType):
        return functools.partial(attribute, instance)  # it rebuilds a bound method by reading the attribute again
    return attribute.__get__(instance, owner)


class OldAttribute:
    """`old` for the readers that `rule` picks. The others get the library's attribute, or its AttributeError."""

    def __init__(self, name: str, old: Any, stock: Any, rule: Rule) -> None:
        self.name, self.old, self.stock, self.rule = name, old, stock, rule

    def __get__(self, instance: Any, owner: Any = None) -> Any:
        frame = None if torch.compiler.is_compiling() else callers.reader(sys._getframe(1))
        # A property has no value on the class, which is where dataclasses look for defaults.
        if (instance is not None or not isinstance(self.old, property)) and self.rule(frame, instance):
            return _bound(self.old, instance, owner)
        if self.stock is not ABSENT:
            return _bound(self.stock, instance, owner)
        holder = f"type object {owner.__name__!r}" if instance is None else f"{owner.__name__!r} object"
        raise AttributeError(f"{holder} has no attribute {self.name!r}")


class OldProperty(OldAttribute):
    """One that also takes assignments."""

    def __set__(self, instance: Any, value: Any) -> None:
        (self.old if self.stock is ABSENT else self.stock).__set__(instance, value)


def stock_attribute(owner: type, name: str) -> Any:
    found = next((vars(base)[name] for base in owner.__mro__ if name in vars(base)), ABSENT)
    return found.stock if isinstance(found, OldAttribute) else found


def restore(owner: type, name: str, old: Any, rule: Rule = would_fail) -> None:
    """Put back an attribute, if the class has lost it."""
    if stock_attribute(owner, name) is ABSENT:
        replace(owner, name, old, rule)


def replace(owner: type, name: str, old: Any, rule: Rule) -> None:
    stock = stock_attribute(owner, name)
    kind = OldProperty if getattr(old if stock is ABSENT else stock, "fset", None) else OldAttribute
    additions.add(owner, name, kind(name, old, stock, rule))
    additions.add(owner, "__dir__", functools.partialmethod(_listed, stock_attribute(owner, "__dir__")))


def _listed(instance: Any, stock_dir: Any) -> list[str]:
    """Code that reads everything that `dir` lists must not meet a name that raises."""
    names, cls = stock_dir.__get__(instance)(), type(instance)
    ours = {name for base in cls.__mro__ for name, value in vars(base).items() if isinstance(value, OldAttribute)}
    hidden = {name for name in ours if stock_attribute(cls, name) is ABSENT} - vars(instance).keys()
    return [name for name in names if name not in hidden]


def insert_base(cls: type, mixin: type) -> None:
    """Make `mixin` the last word before the library's class that it extends, also for calls through `super()`."""
    if not issubclass(cls, mixin):
        bases = list(cls.__bases__)
        bases.insert(next((i for i, base in enumerate(bases) if issubclass(mixin, base)), len(bases)), mixin)
        cls.__bases__ = tuple(bases)
