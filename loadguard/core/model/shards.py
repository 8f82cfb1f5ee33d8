"""A DTensor's shard, and the recipe of the whole tensor that it was cut from. Nothing here talks to another rank."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from loadguard.core.notes import note_of, writable_note
from loadguard.core.recording.recipe import Recipe, last_step, recorded, version_of
from loadguard.core.tensors import CPU, storage_of


class _Whole(NamedTuple):
    recipe: Recipe | None
    step: Any  # the shard's own last step and count of writes at the time. A later write changes the whole.
    version: int


def is_shard(tensor: Tensor) -> bool:
    return hasattr(type(tensor), "placements")


def local_of(tensor: Tensor) -> Tensor:
    return tensor._local_tensor if is_shard(tensor) else tensor


def note_whole(shard: Tensor, recipe: Recipe | None) -> None:
    local = local_of(shard)
    note = writable_note(storage_of(local))
    note.whole = _Whole(recipe, last_step(note), version_of(local))


def recipe_for(shard: Tensor) -> Recipe | None:
    """Of the whole tensor, or of the shard alone where a constructor has made that itself."""
    local = local_of(shard)
    note = note_of(local)
    if (local.is_meta and version_of(shard)) or any(placement.is_partial() for placement in shard.placements):
        return None
    if note.whole is not None:
        is_changed = local.is_meta and (
            last_step(note) is not note.whole.step or version_of(local) > note.whole.version
        )
        return None if is_changed else note.whole.recipe
    recipe = recorded(local) if local.is_meta else note.recipe
    # Drawn from one seed, the shards of all ranks would be equal.
    return None if recipe is None or (recipe.is_drawn and local.shape != shard.shape) else recipe


def slice_for(shard: Tensor, whole: Tensor) -> Tensor:
    """This rank's part of `whole`."""
    shape, mesh = local_of(shard).shape, shard.device_mesh
    if not shape.numel():
        return whole.new_empty(shape)
    for dim in [dim for dim in range(whole.dim()) if whole.shape[dim] != shape[dim]]:
        # torch's own placements split the indices, so that strided and uneven shards come out as torch has them.
        indices = torch.arange(whole.shape[dim], device=CPU).view([1] * dim + [-1] + [1] * (whole.dim() - dim - 1))
        for placement, ranks, rank in zip(shard.placements, mesh.shape, mesh.get_coordinate(), strict=True):
            if getattr(placement, "dim", None) in (dim, dim - whole.dim()):
                indices = placement._split_tensor(indices, ranks, with_padding=False)[0][rank]
        indices = indices.flatten()
        first, count = int(indices[0]), len(indices)
        is_one_stretch = torch.equal(indices, torch.arange(first, first + count, device=CPU))
        whole = whole.narrow(dim, first, count) if is_one_stretch else whole.index_select(dim, indices)
    if whole.shape != shape:
        raise ValueError(f"its placements give this rank {tuple(whole.shape)}, and it holds {tuple(shape)}")
    return whole


def tell_fsdp(modules: list[nn.Module]) -> None:
    """`fully_shard` has its own view of each shard's memory, which it renews after a load or a cast."""
    for module in modules:
        if hasattr(type(module), "_get_fsdp_state"):
            state = module._get_fsdp_state()
            groups = state._fsdp_param_groups if hasattr(state, "_fsdp_param_groups") else [state._fsdp_param_group]
            for held in (held for group in groups if group is not None for held in group.fsdp_params):
                if held.sharded_state.name == "SHARDED":
                    held.reset_sharded_param()
