"""A library fills a finished model from files with `strict=False`, and at most warns. Its calls share one account."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from torch import nn

from loadguard.core.call_stack import frames
from loadguard.core.loading import loader_call
from loadguard.core.loading.accounting import Accounting
from loadguard.core.saved_tensors import SavedTensors


class Interception:
    """Sees each `load_state_dict` that this thread calls on one model."""

    model: nn.Module

    def prepare(self, state: Mapping[str, Any]) -> Mapping[str, Any]:
        return state

    def note(self, state: Mapping[str, Any], result: Any) -> None:
        pass


class FileLoad(Interception):
    def __init__(self, model: nn.Module, source: object) -> None:
        self.model, self.where = model, loader_call.where(model, source)
        self.saved = SavedTensors()
        self.routes: dict[str, str] = {}
        self.unused: dict[str, None] = {}
        self.missing: set[str] | None = None  # until the first piece is loaded
        self.hold_back: Callable[[Mapping[str, Any]], Mapping[str, Any]] | None = None

    def prepare(self, state: Mapping[str, Any]) -> Mapping[str, Any]:
        return self.hold_back(state) if self.hold_back else state

    def note(self, state: Mapping[str, Any], result: Any) -> None:
        self.unused.update(dict.fromkeys(key for key in result.unexpected_keys if key in state))
        self.routes.update((key, key) for key in state if key not in self.unused)
        self.saved.files[self.where] = ()  # something was read, even if it was empty
        self.saved.note({key: state[key] for key in result.unexpected_keys if key in state})
        self.missing = set(result.missing_keys) & (set(result.missing_keys) if self.missing is None else self.missing)

    def refuse_partial_fit(self) -> None:
        if self.missing:
            Accounting(self.model, self.saved, self.routes, self.unused, self.missing, self.where).refuse_partial_fit()


class _Thread(threading.local):
    running: Interception | None = None


_thread = _Thread()


@contextlib.contextmanager
def intercepted(interception: Interception) -> Iterator[None]:
    outer = _thread.running
    try:
        _thread.running = interception
        yield
    finally:
        _thread.running = outer


@contextlib.contextmanager
def accounted(model: nn.Module, source: object) -> Iterator[FileLoad]:
    with intercepted(load := FileLoad(model, source)):
        yield load
    load.refuse_partial_fit()


def running_for(model: nn.Module) -> Interception | None:
    return _thread.running if _thread.running is not None and _thread.running.model is model else None


def check_hub_mixin(model: nn.Module, state: Mapping[str, Any], result: Any) -> None:
    """`PyTorchModelHubMixin` is told by its frame. Its module is also imported by programs that have no torch."""
    if hasattr(type(model), "_load_as_safetensor"):
        ours = (frame for frame in frames() if frame.f_globals.get("__name__") == "huggingface_hub.hub_mixin")
        if frame := next((frame for frame in ours if frame.f_code.co_name.startswith("_load_as_")), None):
            with accounted(model, frame.f_locals.get("model_file")) as load:
                load.note(state, result)
