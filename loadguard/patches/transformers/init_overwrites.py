"""Keep the `_init_weights` that transformers 5 runs after a load from changing what was loaded."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

from torch import Tensor, nn

from loadguard.core.loading import loader_call
from loadguard.core.model.protect import DropWrites, protected_from_writes
from loadguard.core.model.slots import SAVED, slots
from loadguard.patches.transformers import library
from loadguard.report import Finding


@contextlib.contextmanager
def loaded_tensors_protected(model: nn.Module) -> Iterator[None]:
    repair = loader_call.repair_of(model)
    if repair is not None and not library.is_custom(model):
        # The library's own classes never replace a tensor here, which saves a healthy load one walk of the model.
        with DropWrites((name, tensor) for name, tensor in repair.saved_now() if _is_loaded(tensor)) as mode:
            yield
        spared = mode.spared
    else:
        held = slots(model, attributes=False)
        with protected_from_writes([slot for slot in held if slot.kind in SAVED and _is_loaded(slot.tensor)]) as spared:
            yield
    loader_call.log(model, (Finding("restored", name, "kept from _init_weights") for name in dict.fromkeys(spared)))


def _is_loaded(tensor: Tensor) -> bool:
    return "_is_hf_initialized" in vars(tensor) and not tensor.is_meta
