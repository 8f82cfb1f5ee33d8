"""One call of a library's loader: what the steps share while it runs, and its single log line."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from torch import nn

from loadguard.core import per_thread
from loadguard.core.call_stack import constructors_running
from loadguard.core.dtype_lock import DefaultDtypeLock
from loadguard.core.saved_tensors import SavedTensors
from loadguard.core.tensors import under_meta
from loadguard.report import Finding, log_repairs


def where(model: nn.Module | type, source: object = None) -> str:
    name = (model if isinstance(model, type) else type(model)).__name__
    return f"{name} from {source}" if isinstance(source, (str, os.PathLike)) else name


class LoaderCall:
    def __init__(
        self,
        source: object,
        options: Mapping[str, Any] | None = None,
        *,
        repairs_tensors: bool,
        is_recorded: bool = False,
        fits_files: bool = False,
    ) -> None:
        self.source = source  # the folder, repository or pipeline component
        self.options = options or {}  # the loader's keyword arguments
        self.repairs_tensors = repairs_tensors  # whether the library's patch for that is on
        self.is_recorded = is_recorded  # also where only the parameters are built on meta
        self.fits_files = fits_files  # each file that is read holds keys of the latest model
        # Called under a meta context or init_empty_weights, the loader is asked for an empty model.
        self.is_shapes_only = under_meta() or per_thread.is_replaced(per_thread.REGISTER_PARAMETER)
        self.repairs: list[Any] = []  # a LoaderRepair for each model
        self.findings: list[Finding] = []
        self.saved = SavedTensors()
        self.on_read: Callable[[Any], Any] | None = None  # may change each state dict that is read
        self.skipped_init: set[type] = set()  # the types of the real tensors whose initialiser was skipped
        self.is_reading = False  # the library is putting tensors into the model, and needs no help from torch's patches
        self.dtype_lock = DefaultDtypeLock(restores=True)  # a loader may have noted another thread's dtype to put back
        self._outer_constructors = constructors_running()

    def run(self, loader: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Call the loader, then finish the repair of each model that it made."""
        outer = _thread.call
        try:
            try:
                _thread.call = self
                result = loader(*args, **kwargs)
                self.dtype_lock.release()
                for repair in self.repairs:
                    repair.finish()
            finally:
                self._leave(outer)
        finally:
            self._leave(outer)  # in case an interrupt has cut the first attempt short
        if outer is None:
            log_repairs(self.findings)
        else:
            outer.findings += self.findings
        return result

    def _leave(self, outer: LoaderCall | None) -> None:
        _thread.call = outer
        self.dtype_lock.release(has_failed=True)
        # These point back to this call, and the model must not wait for the cycle collector.
        self.repairs, self.on_read = [], None

    def reading(self, reader: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        try:
            self.is_reading = True
            return reader(*args, **kwargs)
        finally:
            self.is_reading = False

    def is_in_constructor(self) -> bool:
        """Whether a constructor that this load called is running. One that called this load does not count."""
        return constructors_running() > self._outer_constructors


class _Thread(threading.local):
    call: LoaderCall | None = None


_thread = _Thread()


def current() -> LoaderCall | None:
    return _thread.call


def repair_of(model: nn.Module) -> Any:
    """The running loader's repair of `model`, or None."""
    return next((repair for repair in (_thread.call.repairs if _thread.call else ()) if repair.model is model), None)


def log(model: nn.Module, repairs: Iterable[Finding]) -> None:
    """Log repairs now, or with the rest of the running loader's."""
    call = _thread.call
    placed = [repair._replace(where=where(model, call and call.source)) for repair in repairs]
    if call is None:
        log_repairs(placed)
    else:
        call.findings += placed
