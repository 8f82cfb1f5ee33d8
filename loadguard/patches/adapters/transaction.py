"""One call that loads an adapter. If it fails or is refused, every model goes back to what it was."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Iterator
from typing import Any

from torch import nn

from loadguard.core.model.snapshot import Snapshot
from loadguard.report import LoadError


class Transaction:
    def __init__(self, models: list[nn.Module], owner: Any, source: object) -> None:
        self.snapshot = Snapshot(models, [] if isinstance(owner, nn.Module) else [owner])
        self.source = source
        self.earlier = {id(model): set(getattr(model, "peft_config", ())) for model in models}
        self.is_lenient = False  # the caller has used the library's own option to accept a partial adapter
        self.reached: set[int] = set()  # the ids of the file's tensors that were offered to a model
        self.state: Any = None  # the file, as diffusers has read it
        self.pipeline: Any = None
        self.adapter_name = ""  # of a running `load_adapter`
        self.has_no_config = False
        self.rewrites_base = False

    def earlier_than(self, model: nn.Module, name: str) -> list[str]:
        """The model's other adapters, if the one of this name is new."""
        was_there = name in self.earlier.get(id(model), ())
        return [] if was_there else [other for other in model.peft_config if other != name]

    def undo(self, _: Any, error: BaseException | None, __: Any) -> None:
        self.snapshot.restore()
        if isinstance(error, LoadError) and self.rewrites_base and not self.snapshot.keeps_data:
            error.args = (f"{error}\nThis adapter's initialisation has rewritten the base weights: load them again.",)


class _Thread(threading.local):
    running: Transaction | None = None


_thread = _Thread()


def current() -> Transaction | None:
    return _thread.running


@contextlib.contextmanager
def whole_or_not_at_all(owner: Any, source: object) -> Iterator[Transaction]:
    """`owner` is a model or a pipeline. The outermost call decides."""
    if _thread.running is not None:
        yield _thread.running
        return
    parts = [owner] if isinstance(owner, nn.Module) else vars(owner).values()
    transaction = Transaction([part for part in parts if isinstance(part, nn.Module)], owner, source)
    with contextlib.ExitStack() as on_failure:
        on_failure.push(transaction.undo)
        try:
            _thread.running = transaction
            yield transaction
        finally:
            _thread.running = None
        on_failure.pop_all()
