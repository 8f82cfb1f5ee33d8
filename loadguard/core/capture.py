"""Turning one torch call into a step of the log."""

from __future__ import annotations

from typing import Any

from torch import Tensor, nn

from loadguard.core import streams
from loadguard.core.calls import map_leaves, tensors_in
from loadguard.core.log import Ref, Step, entry_of, forget, log, new_id, ref_of, version_of
from loadguard.core.stack import constructors_running, is_forward_pass
from loadguard.core.tensors import SMALL_BYTES, storage_of

# A forward pass makes long chains and repeats its writes. Below this depth it is not worth asking if we are in one.
_SHALLOW = 16


class Call:
    """A call and its meta operands as they were before it ran."""

    def __init__(
        self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any], operands: list[Tensor], targets: list[Tensor]
    ) -> None:
        self.func, self.arguments, self.operands = func, (args, kwargs), operands
        self.refs = {id(tensor): ref_of(tensor) for tensor in operands if tensor.is_meta}
        self.storages = [storage_of(tensor) for tensor in operands]
        self.targets = [(tensor, entry_of(storage_of(tensor))) for tensor in targets if tensor.is_meta]

    def log(self, result: Any) -> Any:
        # Where recorders are stacked, the innermost has logged the call already.
        targets = [tensor for tensor, entry in self.targets if entry and self._step_of(tensor) is entry[1]]
        made = {
            position: tensor
            for position, tensor in enumerate(tensors_in(result))
            if tensor.is_meta and self._is_new(storage_of(tensor))
        }
        if not (targets or made):
            return result
        step = self._to_step(targets)
        for tensor in targets:
            storage = storage_of(tensor)
            entry = entry_of(storage)
            if step is None or entry is None:
                forget(storage)
            else:
                log(storage, entry[0], step, max(entry[2], version_of(tensor)))
        if step is not None:
            for position, tensor in made.items():
                storage = storage_of(tensor)
                if entry_of(storage) is None:  # else an earlier result is a view of the same storage
                    step.made[position] = Ref(tensor, storage.nbytes(), new_id(), None)
                    log(storage, step.made[position].token, step, version_of(tensor))
        return result

    @staticmethod
    def _step_of(tensor: Tensor) -> object:
        entry = entry_of(storage_of(tensor))
        return entry[1] if entry else entry_of

    def _is_new(self, storage: Any) -> bool:
        return storage is not None and entry_of(storage) is None and all(storage is not s for s in self.storages)

    def _to_step(self, targets: list[Tensor]) -> Step | None:
        reads = [ref for ref in self.refs.values() if ref is not None]
        if len(reads) < len(self.refs) or any(storage is None for storage in self.storages):
            return None
        if any(ref.step and ref.step.depth > _SHALLOW for ref in reads) and is_forward_pass():
            return None
        # Copying a checkpoint into meta parameters must not keep the checkpoint alive.
        large = any(not tensor.is_meta and tensor.nbytes > SMALL_BYTES for tensor in self.operands)
        if large and any(isinstance(t, nn.Parameter) for t in self.operands) and not constructors_running():
            return None
        args, kwargs = map_leaves(self._frozen, self.arguments)
        step = Step(self.func, args, kwargs, reads, [ref for t in targets if (ref := self.refs[id(t)])])
        streams.follow(step)
        return step

    def _frozen(self, leaf: Any) -> Any:
        """An argument as it is now: real tensors and arrays may change before the replay."""
        if isinstance(leaf, Tensor):
            return self.refs.get(id(leaf)) or leaf.detach().to("cpu", copy=True)
        return leaf.copy() if hasattr(leaf, "__array_interface__") and hasattr(leaf, "copy") else leaf
