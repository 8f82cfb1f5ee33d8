"""What has been added to the library's classes and modules for old code. It comes off with the patches."""

from __future__ import annotations

import threading
from typing import Any

ABSENT: Any = object()

lock = threading.RLock()
_added: dict[tuple[Any, str], tuple[Any, Any]] = {}  # (owner, name) -> (ours, the owner's own)


def has(owner: Any, name: str) -> bool:
    return (owner, name) in _added


def add(owner: Any, name: str, value: Any) -> None:
    if not has(owner, name):
        _added[owner, name] = value, vars(owner).get(name, ABSENT)
        setattr(owner, name, value)


class Additions:
    """Models outlive `uninstall()`, so the next `install()` puts everything back."""

    def __init__(self) -> None:
        for (owner, name), (ours, own) in _added.items():
            if vars(owner).get(name, ABSENT) is own:
                setattr(owner, name, ours)

    def is_in_place(self) -> bool:
        return True

    def remove(self) -> None:
        for (owner, name), (ours, own) in _added.items():
            if vars(owner).get(name) is ours:
                delattr(owner, name) if own is ABSENT else setattr(owner, name, own)
