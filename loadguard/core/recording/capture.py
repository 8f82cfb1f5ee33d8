"""Turning one torch call into a step of a recipe."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from loadguard.core.call_stack import constructors_running, is_forward_pass
from loadguard.core.notes import note_of, note_on
from loadguard.core.recording import seeds
from loadguard.core.recording.recipe import Recipe, Step, forget, last_step, new_id, record, recorded, version_of
from loadguard.core.recording.torch_calls import map_leaves, name_of, template_of, tensors_in
from loadguard.core.tensors import SMALL_BYTES, storage_of

# A forward pass makes long chains and repeats its writes. Below this depth it is not worth asking if we are in one.
_SHALLOW = 16


class Call:
    """A call and its meta operands as they were before it ran."""

    def __init__(
        self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any], operands: list[Tensor], targets: list[Tensor]
    ) -> None:
        self.func, self.arguments, self.operands = func, (args, kwargs), operands
        self.template: Any = template_of(func, args)
        self.recipes = {id(t): recorded(t) for t in operands if t.is_meta and t is not self.template}
        self.storages = [storage_of(tensor) for tensor in operands]
        self.targets = [(tensor, last_step(note_of(tensor))) for tensor in targets if note_of(tensor).token is not None]

    def record(self, result: Any) -> Any:
        # Where recorders are stacked, the innermost has recorded the call already.
        targets = [t for t, step in self.targets if note_of(t).token is not None and last_step(note_of(t)) is step]
        made = {at: tensor for at, tensor in enumerate(tensors_in(result)) if tensor.is_meta and self._is_new(tensor)}
        if not (targets or made):
            return result
        step = self._to_step(targets)
        for tensor in targets:
            note = note_of(tensor)
            if step is None or note.token is None:
                forget(storage_of(tensor))
            else:
                record(storage_of(tensor), note.token, step, max(note.version, version_of(tensor)))
        if step is not None:
            for position, tensor in made.items():
                storage = storage_of(tensor)
                if note_on(storage).token is None:  # else an earlier result is a view of the same storage
                    step.made[position] = Recipe(tensor, storage.nbytes(), new_id(), None)
                    record(storage, step.made[position].token, step, version_of(tensor))
            seeds.follow(step)
        return result

    def _is_new(self, tensor: Tensor) -> bool:
        storage = storage_of(tensor)
        return storage is not None and note_on(storage).token is None and all(storage is not s for s in self.storages)

    def _to_step(self, targets: list[Tensor]) -> Step | None:
        reads = [recipe for recipe in self.recipes.values() if recipe is not None]
        if len(reads) < len(self.recipes) or any(storage is None for storage in self.storages):
            return None
        if any(recipe.step and recipe.step.depth > _SHALLOW for recipe in reads) and is_forward_pass():
            return None
        # Copying a checkpoint into meta parameters, or moving a weight there, must not keep a copy of it.
        real = (tensor for tensor in self.operands if not tensor.is_meta and tensor is not self.template)
        if any(tensor.nbytes > SMALL_BYTES for tensor in real) and not constructors_running():
            return None
        args, kwargs = map_leaves(self._frozen, self.arguments)
        step = Step(self.func, args, kwargs, reads, [recipe for t in targets if (recipe := self.recipes[id(t)])])
        if reads and not torch._C._dispatch_tls_is_dispatch_key_excluded(torch._C.DispatchKey.AutocastCPU):
            step.autocast = getattr(torch, "get_autocast_dtype", lambda _: torch.get_autocast_cpu_dtype())("cpu")
        if name_of(self.func) in ("as_tensor", "asarray") and args and _is_array(args[0]):
            is_shared = len(args) == 1 and str(kwargs.get("dtype")) in ("None", f"torch.{args[0].dtype}")
            step.array = self.arguments[0][0] if is_shared else None
        return step

    def _frozen(self, leaf: Any) -> Any:
        """An argument as it is now: real tensors and arrays may change before the replay."""
        if isinstance(leaf, Tensor) and leaf is self.template:
            blank = torch.empty_like(leaf.detach(), device="meta")
            return Recipe(blank, blank.nbytes, new_id(), None)
        if isinstance(leaf, Tensor):
            return self.recipes.get(id(leaf)) or leaf.detach().to("cpu", copy=True)
        return leaf.copy() if _is_array(leaf) else leaf


def _is_array(value: object) -> bool:
    return hasattr(value, "__array_interface__") and hasattr(value, "copy")
