"""Tensors that share their data, noted before a load replaces them and joined again afterwards."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping
from typing import Any

from torch import Tensor, nn

from loadguard.core.model.places import places_of
from loadguard.core.model.slots import ATTRIBUTE, PARAMETER, SAVED, Slot
from loadguard.core.model.unfilled import lacks_value
from loadguard.core.notes import note_of, writable_note
from loadguard.core.recording.recipe import forget
from loadguard.core.tensors import layout_of, like, same_values, storage_of, values_differ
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
        self.members: dict[str, Slot] = {}
        self._kept_apart: list[Slot] = []
        for group in sharing.values():
            self._note(group)

    def _note(self, group: list[Slot]) -> None:
        saved = sorted((slot for slot in group if slot.kind in SAVED), key=lambda slot: slot.kind != PARAMETER)
        by_layout: dict[Any, list[Slot]] = {}
        for slot in saved:
            by_layout.setdefault(None if storage_of(slot.tensor) is None else layout_of(slot.tensor), []).append(slot)
        for tied in (tied for tied in by_layout.values() if len(tied) > 1):
            self.groups.append({slot.name: (slot.tensor, storage_of(slot.tensor)) for slot in tied})
            self.members.update((slot.name, slot) for slot in tied)
        owners = {id(slot.tensor): slot for slot in reversed(saved)}
        for slot in group:
            if saved and slot.kind not in SAVED:
                owner = owners.get(id(slot.tensor), saved[0])
                if owner.tensor is slot.tensor or lacks_value(slot.tensor):
                    self.views.append(_View(slot, owner))
                    self.members.update({slot.name: slot, owner.name: owner})

    def release(self, names: Collection[str]) -> None:
        """These have tensors of their own by now."""
        self.groups = [{name: group[name] for name in group if name not in names} for group in self.groups]

    def with_every_name(self, state: Mapping[str, Any], delivered: Collection[str] = ()) -> dict[str, Any]:
        """The tied names that `state` lacks, each with the value that it has under another."""
        sources = [(group, next((name for name in group if name in state), None)) for group in self.groups]
        return {n: state[s] for group, s in sources if s for n in group if n not in state and n not in delivered}

    def keep_apart(self, group: Group, places: list[Slot], values: list[Tensor]) -> list[Finding]:
        """If the saved values of a tie differ, have `retie` give each place its own, whatever the library ties."""
        if not any(values_differ(values[0], value) for value in values[1:]):
            return []
        self.groups = [other for other in self.groups if other is not group]
        for slot, value in zip(places, values, strict=True):
            self._kept_apart.append(slot.holding(like(slot.tensor, value.detach().to(slot.tensor))))
        return [untied(slot.name) for slot in places]

    def restore_kept_apart(self) -> None:
        while self._kept_apart:
            slot = self._kept_apart.pop()
            slot.put(slot.tensor)

    def retie(self, held: Iterable[Slot] | None = None) -> list[Finding]:
        """Join what was one tensor, except two saved values that differ."""
        now = {slot.name: slot for slot in (map(Slot.now, self.members.values()) if held is None else held)}
        changed = []
        for group in self.groups:
            members = [now[name] for name in group if name in now]
            filled = {
                m.name: m for m in members if was_replaced(m.tensor, *group[m.name]) and not lacks_value(m.tensor)
            }
            source = next(iter(filled.values() or members), None)
            for member in members:
                if source is None or member.tensor is source.tensor or not _can_share(member.tensor, source.tensor):
                    continue
                has_own_value = member.name in filled if filled else not lacks_value(member.tensor)
                if has_own_value and not same_values(member.tensor, source.tensor):
                    continue
                if group[member.name][0] is group[source.name][0]:
                    tensor = source.tensor
                elif storage_of(member.tensor) is not storage_of(source.tensor):
                    tensor = like(member.tensor, source.tensor.detach())
                else:
                    continue
                member.put(tensor)
                now[member.name] = member.holding(tensor)
                changed.append(member.name)
        changed += [view.name for view in self.views if view.reattach(now)]
        return list(map(retied, changed))


def retied(name: str) -> Finding:
    return Finding("tied", name, "shares its data again")


def untied(name: str) -> Finding:
    return Finding("untied", name, "kept apart: the model ties them, but the checkpoint has different values")


def follow_replaced(unfilled: list[Slot]) -> list[Finding]:
    """Give a replaced meta parameter's successor to those that still hold it: a tied head, or an RNN's weight list."""
    repairs = []
    successors: dict[int, Tensor | None] = {}
    for slot in unfilled:
        if isinstance(slot.tensor, nn.Parameter) and slot.tensor.is_meta:
            if id(slot.tensor) not in successors:
                successors[id(slot.tensor)] = _successor_of(slot.tensor)
            successor = successors[id(slot.tensor)]
            if successor is not None and (slot.kind == ATTRIBUTE or _can_share(slot.tensor, successor)):
                slot.put(successor)
                repairs.append(retied(slot.name))
    return repairs


def follow_emptied(before: list[Slot]) -> list[Slot]:
    """Give the parameters that were on meta the memory that an earlier `to_empty` gave to another of their holders."""
    emptied = {id(slot.tensor): slot for slot in before if slot.kind == PARAMETER and slot.tensor is not None}
    shared = [slot for slot in emptied.values() if len(note_of(slot.tensor).places) > 1]
    for slot in shared:
        new, note = slot.current(), writable_note(storage_of(slot.tensor))
        first = _successor_of(slot.tensor, besides=new) if note.was_emptied else None
        if first is not None and new is not None and (first.dtype, first.device) == (new.dtype, new.device):
            slot.put(first if _can_share(new, first) else new)
        note.was_emptied = True
    return shared


def _successor_of(old: Tensor, besides: Tensor | None = None) -> Tensor | None:
    now = (module._parameters.get(key) for module, key in places_of(old))
    return next((new for new in now if new is not None and new is not besides and not new.is_meta), None)


def was_replaced(tensor: Tensor, old: Tensor, old_storage: Any) -> bool:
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
            forget(storage_of(slot.tensor))  # its recipe describes the initial weights, not the loaded ones
            return False
        base = owner if slot.tensor.requires_grad else owner.detach()
        slot.put(base.as_strided(shape, stride, owner.storage_offset() + start))
        return True
