"""Tensors that share their data, noted before a load replaces them and joined again afterwards."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from loadguard.core.holes import lacks_value
from loadguard.core.log import forget
from loadguard.core.slots import PARAMETER, SAVED, Slot
from loadguard.core.tensors import layout_of, like, same_values, storage_of
from loadguard.report import Finding

Group = dict[str, tuple[Tensor, Any]]  # the saved names of one tensor -> object, storage


class Ties:
    """Keeps alive only the tensors that are held under several names."""

    def __init__(self, held: list[Slot]) -> None:
        first: dict[int, Slot] = {}
        sharing: dict[int, list[Slot]] = {}
        for slot in held:
            storage = storage_of(slot.tensor)
            data = id(slot.tensor if storage is None else storage)
            if first.setdefault(data, slot) is not slot:
                sharing.setdefault(data, [first[data]]).append(slot)
        self.groups: list[Group] = []
        self.views: list[_View] = []
        self.members: list[Slot] = []
        for group in sharing.values():
            self._note(group)

    def _note(self, group: list[Slot]) -> None:
        saved = sorted((slot for slot in group if slot.kind in SAVED), key=lambda slot: slot.kind != PARAMETER)
        by_layout: dict[Any, Group] = {}
        for slot in saved:
            layout = None if storage_of(slot.tensor) is None else layout_of(slot.tensor)
            by_layout.setdefault(layout, {})[slot.name] = (slot.tensor, storage_of(slot.tensor))
        groups = [names for names in by_layout.values() if len(names) > 1]
        self.groups += groups
        self.members += [slot for slot in saved if any(slot.name in names for names in groups)]
        for slot in group:
            if saved and slot.kind not in SAVED:
                owner = next((other for other in saved if other.tensor is slot.tensor), saved[0])
                if owner.tensor is slot.tensor or lacks_value(slot.tensor):
                    self.views.append(_View(slot, owner))
                    self.members += (slot, owner)

    def retie(self, held: list[Slot]) -> list[Finding]:
        """Join what was one tensor, except two saved values that differ."""
        if not (self.groups or self.views):
            return []
        now = {slot.name: slot for slot in held}
        changed = []
        for group in self.groups:
            members = [now[name] for name in group if name in now]
            filled = [m for m in members if not lacks_value(m.tensor) and _was_replaced(m.tensor, *group[m.name])]
            source = next(iter(filled or members), None)
            for member in members:
                if source is None or member.tensor is source.tensor or not _can_share(member.tensor, source.tensor):
                    continue
                has_own_value = any(member is m for m in filled) if filled else not lacks_value(member.tensor)
                if has_own_value and not same_values(member.tensor, source.tensor):
                    continue
                if group[member.name][0] is group[source.name][0]:
                    tensor = source.tensor
                elif storage_of(member.tensor) is not storage_of(source.tensor):
                    tensor = like(member.tensor, source.tensor.detach())
                else:
                    continue
                member.put(tensor)
                now[member.name] = member._replace(tensor=tensor)
                changed.append(member.name)
        changed += [view.name for view in self.views if view.reattach(now)]
        return list(map(retied, changed))


def retied(name: str) -> Finding:
    return Finding("tied", name, "shares its data again")


def _was_replaced(tensor: Tensor, old: Tensor, old_storage: Any) -> bool:
    return tensor is not old if old_storage is None else storage_of(tensor) is not old_storage


def _can_share(tensor: Tensor, source: Tensor) -> bool:
    """A quantized head is no stand-in for an embedding."""
    return type(tensor) is type(source) and tensor.shape == source.shape


class _View:
    """An unsaved tensor that is a saved one, or a view of it."""

    def __init__(self, slot: Slot, owner: Slot) -> None:
        self.name, self.owner = slot.name, owner.name
        self.is_same_object = slot.tensor is owner.tensor
        if not self.is_same_object:
            self.layout, self.owner_layout = layout_of(slot.tensor), layout_of(owner.tensor)

    def reattach(self, now: dict[str, Slot]) -> bool:
        if self.name not in now or self.owner not in now:
            return False
        slot, owner = now[self.name], now[self.owner].tensor
        if self.is_same_object:
            slot.put(owner)
            return slot.tensor is not owner
        if not lacks_value(slot.tensor) or storage_of(owner) is storage_of(slot.tensor):
            return False
        dtype, offset, shape, stride = self.layout
        owner_dtype, owner_offset, _, owner_stride = self.owner_layout
        start = offset - owner_offset
        end = start + sum((length - 1) * step for length, step in zip(shape, stride, strict=True))
        if dtype != owner_dtype or owner.stride() != owner_stride or not 0 <= start <= end < owner.numel():
            forget(storage_of(slot.tensor))  # its log describes the initial weights, not the loaded ones
            return False
        base = owner if slot.tensor.requires_grad else owner.detach()
        slot.put(base.as_strided(shape, stride, owner.storage_offset() + start))
        return True
