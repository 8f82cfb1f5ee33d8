"""Parting a tie that loadguard has kept, when a checkpoint brings two values for it.

torch's `to_empty` unties weights, so a run that began without loadguard has trained and saved both.
"""

from __future__ import annotations

import copy
import functools
import gc
import weakref
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from loadguard.core.model.places import places_of
from loadguard.core.model.slots import BUFFER, PARAMETER, Slot
from loadguard.core.model.ties import untied
from loadguard.core.tensors import like, memory_of, values_differ
from loadguard.refusal import refuse
from loadguard.report import Finding


class _Holder:
    """A module with such a tie."""

    def __init__(self, module: nn.Module) -> None:
        self.module = weakref.ref(module, functools.partial(_holders.pop, id(module)))
        self.names: dict[str, str] = {}  # by key
        self.loaded: set[str] = set()  # the keys that a checkpoint has given a value


_holders: dict[int, _Holder] = {}


def remember(tied: Iterable[Slot]) -> None:
    """Note slots that share a tensor, and other modules that hold it on meta."""
    seen: set[int] = set()
    for slot in tied:
        others = [] if id(slot.tensor) in seen else list(places_of(slot.tensor))
        seen.add(id(slot.tensor))
        for module, key in (*others, (slot.module, slot.key)):
            holder = _holders.get(id(module)) or _holders.setdefault(id(module), _Holder(module))
            holder.names[key] = slot.name if module is slot.module else holder.names.get(key, key)


def is_remembered(modules: Iterable[nn.Module]) -> bool:
    return bool(_holders) and not _holders.keys().isdisjoint(map(id, modules))


def remembered_ties() -> list[list[Slot]]:
    groups: dict[int, list[Slot]] = {}
    for holder in list(_holders.values()):
        module: Any = holder.module()
        for key, name in list(holder.names.items()) if module is not None else ():
            kind = PARAMETER if key in module._parameters else BUFFER
            slot = Slot(name, None, kind, module, key).now()
            if slot.tensor is not None:
                groups.setdefault(id(slot.tensor), []).append(slot)
    return [group for group in groups.values() if len(group) > 1]


def part_differing(incoming: list[tuple[Slot, Tensor]], model: nn.Module) -> list[Finding]:
    """Give a tensor of its own to each slot whose incoming value would overwrite another name's saved one."""
    arriving = {
        (id(slot.module), slot.key): (slot, value)
        for slot, value in incoming
        # The model's own tensor, in a state dict that was updated in part, is no saved value.
        if id(slot.module) in _holders and memory_of(value) != memory_of(slot.tensor)
    }
    findings = []
    for group in remembered_ties() if arriving else ():
        due = [arriving[place] for slot in group if (place := (id(slot.module), slot.key)) in arriving]
        loaded = {(id(slot.module), slot.key) for slot in group if slot.key in _holders[id(slot.module)].loaded}
        # An earlier shard may have brought the other name.
        kept = group[0].tensor if loaded and loaded.isdisjoint(arriving) else due[0][1] if due else None
        for slot, value in due:
            if value is not kept and values_differ(kept, value):
                part(slot, model)
                findings.append(untied(slot.name))
    for module_id, key in arriving:
        _holders[module_id].loaded.add(key)
    return findings


def part(slot: Slot, model: nn.Module | None = None) -> Tensor:
    """Put a copy in the slot, and tell those who hold the model's parameters. Nothing else knows who they are."""
    old = slot.tensor
    new = like(old, old.detach().clone())
    kinds = ("DistributedDataParallel", "FullyShardedDataParallel", "FSDPParamGroup", "Optimizer")
    found: dict[str, list[Any]] = {kind: [] for kind in kinds}
    objects = gc.get_objects()
    roles = {cls: {base.__name__ for base in type.mro(cls)} & found.keys() for cls in set(map(type, objects))}
    for item in objects:
        for role in roles[type(item)]:
            found[role].append(item)
    wrappers = [
        w for w in found["DistributedDataParallel"] + found["FullyShardedDataParallel"] if "_modules" in vars(w)
    ]
    sharded = [(group, held) for group in found["FSDPParamGroup"] for held in vars(group).get("fsdp_params", ())]
    is_gathered = any(vars(held).get("_unsharded_param") is old for _, held in sharded)
    if is_gathered or any(module is slot.module for wrapper in wrappers for module in wrapper.modules()):
        cause = "tied in the model, but the checkpoint has different values, and a parallel wrapper holds the tie"
        refuse([Finding("mismatch", slot.name, cause, "Load before you wrap the model, or build it untied.")])
        return old
    slot.put(new)
    for group, held in sharded:
        if held.sharded_param is old:
            group.fsdp_params.append(_shard_apart(held, slot, new))
    order = {id(parameter): index for index, parameter in enumerate(model.parameters())} if model else {}
    for optimizer in (item for item in found["Optimizer"] if isinstance(item, torch.optim.Optimizer)):
        for weights in (group["params"] for group in vars(optimizer).get("param_groups", ())):
            if id(old) in map(id, weights) and id(new) not in map(id, weights):
                # In the model's order, which is how a saved optimizer state has them.
                later = (at for at, weight in enumerate(weights) if order.get(id(weight), -1) > order.get(id(new), 0))
                weights.insert(next(later, len(weights)), new)
    return new


def _shard_apart(shared: Any, slot: Slot, new: Tensor) -> Any:
    """`fully_shard` keeps one record for a tied parameter. Make a second."""
    info = shared._module_info
    places = [(info.module, info.param_name), *zip(info.shared_modules, info.shared_param_names, strict=True)]
    first, *rest = (place for place in places if not (place[0] is slot.module and place[1] == slot.key))
    shared._module_info = type(info)(*first, [module for module, _ in rest], [key for _, key in rest])
    own = copy.copy(shared)
    vars(own).pop("_unsharded_param", None)
    own._module_info, own.sharded_param = type(info)(slot.module, slot.key), new
    own._orig_param_uid = -id(own)  # or FSDP takes the two for one parameter in two groups
    own.all_gather_outputs, own._unsharded_inner_tensors = [], []
    own.reset_sharded_param()
    slot.module.register_load_state_dict_post_hook(lambda *_: own.reset_sharded_param())
    return own
