"""Replacing a process-wide name for a while, and for the calling thread alone."""

from __future__ import annotations

import contextlib
import functools
import os
import threading
from collections.abc import Iterator, Mapping
from typing import Any

from torch import nn

Place = tuple[Any, str]  # (module or class, attribute)
REGISTER_PARAMETER: Place = (nn.Module, "register_parameter")


class _Thread(threading.local):
    replaced: Mapping[Place, Any] = {}


_thread = _Thread()
_lock = threading.RLock()
_shared: dict[Place, _Dispatcher] = {}


class _Flag:
    def __init__(self, place: Place, original: bool) -> None:
        self.place, self.original = place, original

    def __bool__(self) -> bool:
        return bool(_thread.replaced.get(self.place, self.original))


class _Dispatcher:
    """Stands in a place while any thread has replaced it, and gives each thread its own value."""

    def __init__(self, place: Place) -> None:
        self.place = place
        self.users: dict[object, int] = {}  # replacement -> thread
        self.original = original = getattr(*place)

        def dispatch(*args: Any, **kwargs: Any) -> Any:
            return _thread.replaced.get(place, original)(*args, **kwargs)

        self.stand_in = functools.update_wrapper(dispatch, original) if callable(original) else _Flag(place, original)

    def leave(self, user: object) -> None:
        self.users.pop(user, None)
        if not self.users:
            # If someone has wrapped the stand-in meanwhile it has to stay, and only passes calls on.
            if getattr(*self.place) is self.stand_in:
                setattr(*self.place, self.original)
            del _shared[self.place]


def is_replaced(place: Place) -> bool:
    return place in _thread.replaced


def current(place: Place) -> Any:
    """What `place` is for this thread, for a replacement that calls what it replaces."""
    with _lock:
        return _thread.replaced.get(place, _shared[place].original if place in _shared else getattr(*place))


@contextlib.contextmanager
def replaced_in_this_thread(replacements: Mapping[Place, Any]) -> Iterator[None]:
    before, user = _thread.replaced, object()
    try:
        with _lock:
            for place in replacements:
                if place not in _shared:
                    _shared[place] = _Dispatcher(place)
                dispatcher = _shared[place]
                dispatcher.users[user] = threading.get_ident()
                if getattr(*place) is dispatcher.original:
                    setattr(*place, dispatcher.stand_in)
        _thread.replaced = {**before, **replacements}
        yield
    finally:
        _thread.replaced = before
        with _lock:
            for place in replacements:
                if place in _shared:
                    _shared[place].leave(user)


@contextlib.contextmanager
def originals() -> Iterator[None]:
    """Let this thread see the originals again."""
    before = _thread.replaced
    try:
        _thread.replaced = {}
        yield
    finally:
        _thread.replaced = before


@contextlib.contextmanager
def attribute_on(instance: Any, name: str, value: Any) -> Iterator[None]:
    """Give one object an attribute for a while, past its `__setattr__`."""
    before = {name: vars(instance)[name]} if name in vars(instance) else {}
    try:
        vars(instance)[name] = value
        yield
    finally:
        vars(instance).pop(name, None)
        vars(instance).update(before)


def _drop_other_threads() -> None:
    global _lock
    _lock = threading.RLock()
    for dispatcher in list(_shared.values()):
        for user, thread in list(dispatcher.users.items()):
            if thread != threading.get_ident():
                dispatcher.leave(user)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_drop_other_threads)
