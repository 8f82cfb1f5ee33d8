"""One call of a library's loader: what the patches share while it runs, and its single log line."""

from __future__ import annotations

import contextlib
import os
import threading
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any

from torch import nn

from loadguard.core import swaps
from loadguard.core.stack import constructors_running
from loadguard.core.tensors import under_meta
from loadguard.core.window import Window, lending_to_helpers, own_window
from loadguard.report import Finding, log_repairs

if TYPE_CHECKING:
    from loadguard.core.subject import Subject


def where(model: nn.Module | type, source: object = None) -> str:
    name = (model if isinstance(model, type) else type(model)).__name__
    return f"{name} from {source}" if isinstance(source, (str, os.PathLike)) else name


class Load:
    def __init__(self, source: object, options: Mapping[str, Any], is_recorded: bool) -> None:
        self.source = source  # the folder, repository or pipeline component
        self.options = options  # the loader's keyword arguments
        # Called under a meta context or init_empty_weights, the loader is asked for an empty model.
        self.is_shapes_only = under_meta() or swaps.is_swapped(swaps.REGISTER_PARAMETER)
        self.is_recorded = is_recorded  # also where only the parameters are built on meta
        self.has_skipped_init = False  # of real memory
        self.subjects: list[Subject] = []
        self.repairs: list[Finding] = []
        self.is_reading = False  # the library is putting tensors into the model, and needs no help from torch's patches
        self.reads_for_subject = False  # each file that is read holds keys of the latest subject
        self.files: list[str] = []
        self.read: dict[str, Collection[str]] = {}  # file -> its keys
        self.checks: list[Callable[[Subject], None]] = []  # run on each model before its holes are filled
        self._window = Window()
        self._outer_constructors = constructors_running()

    def is_in_constructor(self) -> bool:
        """Whether a constructor that this load called is running. One that called this load does not count."""
        return constructors_running() > self._outer_constructors

    def subject_of(self, model: nn.Module) -> Subject | None:
        return next((subject for subject in self.subjects if subject.model is model), None)

    def note_read(self, file: str, keys: Iterable[str]) -> None:
        if file not in self.read:  # the first to see a file sees its keys before any renaming
            self.read[file] = list(keys)

    def exclude_others(self) -> None:
        """Keep other loads from changing the default dtype until `admit_others`, or until this load ends."""
        if own_window() is None or _thread.outer_holds_window:
            self._window.open()

    def admit_others(self) -> None:
        self._window.close()


class _Thread(threading.local):
    load: Load | None = None
    outer_holds_window = False


_thread = _Thread()


def current() -> Load | None:
    return _thread.load


@contextlib.contextmanager
def loading(source: object, options: Mapping[str, Any] | None = None, *, is_recorded: bool = False) -> Iterator[Load]:
    """Run a loader, then finish each model that it made."""
    load = Load(source, options or {}, is_recorded)
    outer = _thread.load, _thread.outer_holds_window
    try:
        _thread.load, _thread.outer_holds_window = load, own_window() is not None
        with lending_to_helpers():
            yield load
            load.admit_others()
            for subject in load.subjects:
                subject.finish()
    finally:
        _thread.load, _thread.outer_holds_window = outer
        load.admit_others()
        # A subject points back to its load. The model must not wait for the cycle collector.
        load.subjects, load.checks = [], []
    if outer[0] is None:
        log_repairs(load.repairs)
    else:
        outer[0].repairs += load.repairs


def note_repairs(model: nn.Module, repairs: Iterable[Finding]) -> None:
    """Log repairs now, or with the rest of the running load's."""
    load = _thread.load
    placed = [repair._replace(where=where(model, load and load.source)) for repair in repairs]
    if load is None:
        log_repairs(placed)
    else:
        load.repairs += placed
