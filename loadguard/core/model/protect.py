"""Running a model's initialiser without letting it touch tensors that already have their values."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator
from typing import Any

from torch import Tensor
from torch.overrides import TorchFunctionMode

from loadguard.core.model.slots import Slot
from loadguard.core.recording.torch_calls import sets_data, written
from loadguard.core.tensors import same_values, storages_of


class DropWrites(TorchFunctionMode):
    """Drops every write to the given tensors, through any view of them. `spared` collects their names."""

    def __init__(self, protected: Iterable[tuple[str, Tensor]]) -> None:
        super().__init__()
        self.protected = protected
        self.spared: list[str] = []
        self.names: dict[int, str] | None = None

    def __torch_function__(self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        targets = [args[0]] if sets_data(func) else written(func, args, kwargs)
        if targets and (hit := self._names_of(targets)):
            self.spared += hit
            return None if sets_data(func) else targets[0]
        return func(*args, **kwargs)

    def _names_of(self, targets: list[Tensor]) -> list[str]:
        if self.names is None:
            self.names = {id(storage): name for name, tensor in self.protected for _, storage in storages_of(tensor)}
        return [self.names[id(s)] for target in targets for _, s in storages_of(target) if id(s) in self.names]


def put_back(protected: list[Slot]) -> list[str]:
    """Undo the replacement of parameters and buffers by other values, and return their names."""
    names = []
    for slot in protected:
        now = slot.now().tensor
        if now is not slot.tensor and not same_values(now, slot.tensor):
            slot.put(slot.tensor)
            names.append(slot.name)
    return names


@contextlib.contextmanager
def protected_from_writes(protected: list[Slot]) -> Iterator[list[str]]:
    """A `DropWrites` that also undoes replacements. Yields the names that were spared."""
    with DropWrites((slot.name, slot.tensor) for slot in protected) as mode:
        yield mode.spared
    mode.spared += put_back(protected)
