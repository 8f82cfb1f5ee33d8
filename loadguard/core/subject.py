"""A model that a library is loading: what it looked like before, and making it whole afterwards."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from loadguard.core import canary, guard
from loadguard.core.hidden import restore_hidden
from loadguard.core.holes import find_holes, hole_findings, is_intended, lacks_value, recipe_of
from loadguard.core.load import Load, note_repairs, where
from loadguard.core.repair import deliver, device_finder, fill, mend
from loadguard.core.slots import NON_PARAMETERS, PARAMETER, SAVED, Holders, Slot, all_modules, slots
from loadguard.core.tensors import CPU, plain_torch
from loadguard.core.ties import Ties
from loadguard.core.twin import build_twin, recipes_from
from loadguard.core.window import Window
from loadguard.report import Finding, LoadError


def place_of(device_map: Mapping[str, Any] | None, name: str) -> str:
    """What a device map says of a tensor or module: "disk", a device, or "" if nothing."""
    while device_map and name and name not in device_map:
        name = name.rpartition(".")[0]
    place = (device_map or {}).get(name, "")
    return f"cuda:{place}" if isinstance(place, int) else str(place)


class Subject:
    def __init__(self, load: Load, model: nn.Module) -> None:
        self.load, self.model, self.where = load, model, where(model, load.source)
        with plain_torch():
            holders: Holders = {}
            self.before = slots(model, holders=holders)
            if not load.is_shapes_only:  # where an eager build has them
                note_repairs(model, restore_hidden(model, self.before, holders, CPU))
            self.ties = Ties(self.before)
            for slot in self.before if load.has_skipped_init else ():
                canary.mark_if_spread(slot.tensor)
        self.names = {slot.name: (slot.module, slot.key) for slot in self.before if slot.kind in SAVED}
        # Holding the real weights of a model that was built eagerly would double the memory of the load.
        self.before = [slot for slot in self.before if slot.tensor.is_meta or slot.kind not in SAVED]
        self.was_built_on_meta = any(slot.kind in SAVED for slot in self.before)
        self.routes: dict[str, str] = {}  # key -> name, as far as the checkpoint's keys are known
        self.device_map: Mapping[str, Any] | None = None
        self.build: Callable[[], nn.Module] | None = None  # makes a twin
        self.build_dtype = torch.get_default_dtype()
        self.fetch: Callable[[Iterable[str]], Mapping[str, Tensor]] | None = None  # reads names from the checkpoint
        self.takes_new_weights = False  # a parameter that the checkpoint lacks is initialised, not an error
        self.may_stay_empty = False  # its weights come later, from a broadcast or another call
        self.kept_apart: list[Slot] = []  # saved with values of their own, whatever the library ties
        self.is_whole = False
        load.subjects.append(self)

    def finish(self, *, before_offload: bool = False) -> None:
        """Tie, fill and restore what can be, and raise for the rest."""
        if self.is_whole:
            return
        with plain_torch():
            while self.kept_apart:
                slot = self.kept_apart.pop()
                slot.put(slot.tensor)
            repairs = self.retie()
            for check in self.load.checks:
                check(self)
            held = [] if self._has_every_value() else slots(self.model)
            holes = find_holes(self.model, held)
        awaited = [slot for slot in holes if self._is_awaited(slot, before_offload)]
        if len(awaited) < len(holes):
            excused = {id(slot.tensor) for slot in awaited}
            filled, left = self._fill([slot for slot in held if id(slot.tensor) not in excused])
            if left and not self.may_stay_empty:
                raise LoadError(hole_findings(left, self.where))
            repairs, awaited = repairs + filled, awaited + left
        note_repairs(self.model, repairs)
        self.is_whole = not awaited
        if (awaited or self.may_stay_empty) and not before_offload:
            guard.arm(self.model, awaited)

    def require_match(self, keys: Collection[str]) -> None:
        """A checkpoint of which no key fits would give a random model."""
        if keys and self.names and not self.routes and not self._renames_keys_itself():
            cause = (
                f"no key of the checkpoint names a tensor of the model, which has names like {next(iter(self.names))}"
            )
            remedy = "Check that the checkpoint is for this class, or rename its keys."
            raise LoadError(Finding("unmatched", key, cause, remedy, self.where) for key in keys)

    def _renames_keys_itself(self) -> bool:
        """The loaders for a model with real weights run its hooks and overrides, which may take any keys."""
        return not self.was_built_on_meta and any(
            module._load_state_dict_pre_hooks or not module._load_from_state_dict.__module__.startswith("torch.")
            for module in all_modules(self.model)
        )

    def retie(self) -> list[Finding]:
        return self.ties.retie([slot.now() for slot in self.ties.members])

    def saved_now(self) -> Iterator[tuple[str, Tensor]]:
        for name, (module, key) in self.names.items():
            tensor = module._parameters.get(key)
            if tensor is not None or (tensor := module._buffers.get(key)) is not None:
                yield name, tensor

    def _has_every_value(self) -> bool:
        """The test of a healthy load, which needs no second walk of the model."""
        unsaved = (slot.now().tensor for slot in self.before if slot.kind not in SAVED)
        return not any(map(lacks_value, unsaved)) and not any(lacks_value(tensor) for _, tensor in self.saved_now())

    def _is_awaited(self, slot: Slot, before_offload: bool) -> bool:
        place = place_of(self.device_map, slot.name)
        if self.load.is_shapes_only or place == "meta":
            return True
        return slot.kind in SAVED and (
            self.may_stay_empty or (before_offload and place == "disk" and slot.tensor.is_meta)
        )

    def _fill(self, held: list[Slot]) -> tuple[list[Finding], list[Slot]]:
        """The repairs, and the holes that are left."""
        nearest = device_finder(held)

        def device_of(slot: Slot) -> torch.device:
            place = place_of(self.device_map, slot.name) if slot.tensor.is_meta else ""
            return CPU if place == "disk" else torch.device(place) if place else nearest(slot)

        with plain_torch():
            repairs = self._fetch([slot for slot in held if slot.kind in SAVED and slot.tensor.is_meta], device_of)
            held = [slot.now() for slot in held]
            mended, holes = mend(self.model, held, draw=NON_PARAMETERS, device_of=device_of)
        # Weights that a library would leave on meta are trained ones that the checkpoint lacks.
        new = [slot for slot in holes if slot.kind not in SAVED or self.takes_new_weights or not slot.tensor.is_meta]
        # Where there is a twin to be had, parameters were made for real, and only the twin knows if they were filled.
        refs = [(slot, None if slot.kind == PARAMETER and self.build else recipe_of(slot.tensor)) for slot in new]
        recipes = [(slot, ref) for slot, ref in refs if ref is not None]
        unrecorded = [slot for slot, ref in refs if ref is None]
        if unrecorded and len(new) == len(holes):
            recipes += recipes_from(self.twin(), unrecorded)
        # A parameter that its constructor leaves uninitialised has no value to give.
        recipes = [(slot, ref) for slot, ref in recipes if ref.step is not None or slot.kind not in SAVED]
        filled = {slot.name for slot, _ in recipes}
        repairs += mended + (fill(recipes, device_of) if recipes else [])
        with plain_torch():
            repairs += self.ties.retie(slots(self.model))
        return repairs, [slot for slot in holes if slot.name not in filled and not is_intended(slot)]

    def _fetch(self, holes: list[Slot], device_of: Callable[[Slot], torch.device]) -> list[Finding]:
        values = self.fetch(slot.name for slot in holes) if self.fetch and holes else {}
        found = [slot for slot in holes if slot.name in values and values[slot.name].shape == slot.tensor.shape]
        delivered = {id(s.tensor): deliver(s.tensor, values[s.name].to(device_of(s))) for s in found}
        for slot in holes:
            if id(slot.tensor) in delivered:
                slot.put(delivered[id(slot.tensor)])
        return [Finding("restored", slot.name, "left on the meta device, read from the checkpoint") for slot in found]

    def twin(self) -> list[Slot]:
        if self.build is None:
            return []
        with Window():
            torch.set_default_dtype(self.build_dtype)
            try:
                return slots(build_twin(self.build))
            except (RuntimeError, TypeError, ValueError):  # it cannot be built on meta, so the holes are reported
                return []
