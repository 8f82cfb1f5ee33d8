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


class FileLoad:
    def __init__(self, model: nn.Module, source: object) -> None:
        self.model, self.where = model, loader_call.where(model, source)
        self.saved = SavedTensors()
        self.routes: dict[str, str] = {}
        self.unused: dict[str, None] = {}
        self.missing: set[str] | None = None  # until the first piece is loaded
        self.prepare: Callable[[Mapping[str, Any]], Mapping[str, Any]] = lambda state: state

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
    running: FileLoad | None = None


_thread = _Thread()


@contextlib.contextmanager
def accounted(model: nn.Module, source: object) -> Iterator[FileLoad]:
    outer, _thread.running = _thread.running, (load := FileLoad(model, source))
    try:
        yield load
    finally:
        _thread.running = outer
    load.refuse_partial_fit()


def running_for(model: nn.Module) -> FileLoad | None:
    return _thread.running if _thread.running is not None and _thread.running.model is model else None


def check_hub_mixin(model: nn.Module, state: Mapping[str, Any], result: Any) -> None:
    """`PyTorchModelHubMixin` is told by its frame. Its module is also imported by programs that have no torch."""
    if hasattr(type(model), "_load_as_safetensor"):
        ours = (frame for frame in frames() if frame.f_globals.get("__name__") == "huggingface_hub.hub_mixin")
        if frame := next((frame for frame in ours if frame.f_code.co_name.startswith("_load_as_")), None):
            with accounted(model, frame.f_locals.get("model_file")) as load:
                load.note(state, result)
