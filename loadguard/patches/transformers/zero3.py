"""DeepSpeed's ZeRO-3 copies each new parameter into partitions, with the marker of a skipped initialiser in it."""

from __future__ import annotations

import sys
from collections.abc import Collection

from loadguard.core.loading import loader_call
from loadguard.core.loading.allowances import refuse_unfilled
from loadguard.core.loading.rebuild import recipes_from
from loadguard.core.model import markers
from loadguard.core.model.fill import fill
from loadguard.core.model.unfilled import lacks_value
from loadguard.core.tensors import plain_torch
from loadguard.patches.transformers.library import modeling_utils
from loadguard.patches.transformers.repair import PretrainedRepair


def initialise(missing: Collection[str], repair: PretrainedRepair) -> None:
    """Give the parameters that nothing has written their constructor's values. Every rank has the same `missing`."""
    tied = repair.ties.with_every_name({name: None for name in repair.names if name not in missing})
    new = [slot.now() for name, slot in repair.names.items() if name in missing and name not in tied]
    twin = None
    for slot in (slot for slot in new if hasattr(slot.tensor, "ds_id")):
        with sys.modules["deepspeed"].zero.GatheredParameters([slot.tensor], modifier_rank=0):
            with plain_torch():
                markers.notice_spread(slot.tensor)
                if not lacks_value(slot.tensor):
                    continue
            if twin is None:
                with modeling_utils().set_zero3_state():  # or an inner model would be partitioned
                    twin = repair.twin() if repair.twin else []
            recipes = [(slot, recipe) for _, recipe in recipes_from(twin, [slot]) if recipe.step is not None]
            if not (repairs := fill(recipes, lambda filled: filled.tensor.device)):
                refuse_unfilled([slot], repair.where)
            loader_call.log(repair.model, repairs)
