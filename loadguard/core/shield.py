"""Running a model's initialiser without letting it touch tensors that already have their values."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

from torch import Tensor
from torch.overrides import TorchFunctionMode

from loadguard.core.calls import name_of, written
from loadguard.core.slots import Slot
from loadguard.core.tensors import same_values, storages_of


class _Shield(TorchFunctionMode):
    def __init__(self, protected: list[Slot], spared: list[str]) -> None:
        super().__init__()
        self.protected, self.spared = protected, spared
        self.names: dict[int, str] | None = None

    def __torch_function__(self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        sets_data = name_of(func) == "__set__" and func.__self__.__name__ == "data"
        targets = [args[0]] if sets_data else written(func, args, kwargs)
        if targets and (hit := self._names_of(targets)):
            self.spared += hit
            return None if sets_data else targets[0]
        return func(*args, **kwargs)

    def _names_of(self, targets: list[Tensor]) -> list[str]:
        if self.names is None:
            self.names = {id(s): slot.name for slot in self.protected for _, s in storages_of(slot.tensor)}
        return [self.names[id(s)] for target in targets for _, s in storages_of(target) if id(s) in self.names]


@contextlib.contextmanager
def shielded(protected: list[Slot]) -> Iterator[list[str]]:
    """Drop writes to `protected`, by any view, and undo their replacement. Yields the names that were spared."""
    spared: list[str] = []
    with _Shield(protected, spared):
        yield spared
    spared += put_back(protected)


def put_back(protected: list[Slot]) -> list[str]:
    """Undo the replacement of parameters and buffers by other values, and return their names."""
    names = []
    for slot in protected:
        now = slot.now().tensor
        if now is not slot.tensor and not same_values(now, slot.tensor):
            slot.put(slot.tensor)
            names.append(slot.name)
    return names
