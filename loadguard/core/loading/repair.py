"""The one repair: note a model's slots and ties before a load, and afterwards tie, fill, and raise or defer."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from loadguard.core.loading import allowances, first_use, forward_check, loader_call
from loadguard.core.loading.rebuild import recipes_from
from loadguard.core.model import closures
from loadguard.core.model.fill import DeviceOf, ask_modules, deliver, device_finder, fill, place_of
from loadguard.core.model.hand_over import hand_over_all
from loadguard.core.model.slots import (
    ATTRIBUTE,
    NON_PARAMETERS,
    NON_PERSISTENT,
    PARAMETER,
    SAVED,
    Holders,
    Slot,
    all_modules,
    slots,
)
from loadguard.core.model.ties import Ties, follow_replaced
from loadguard.core.model.unfilled import findings_for, lacks_value, recipe_of, unfilled_slots
from loadguard.core.tensors import plain_torch, storage_of, unobserved
from loadguard.refusal import EVERYTHING, is_named, matches, refuse
from loadguard.report import Finding, to_empty_listeners

Which = Callable[[Slot], bool]


def _none(slot: Slot) -> bool:
    return False


def _every(slot: Slot) -> bool:
    return True


def _is_real(slot: Slot) -> bool:
    return not slot.tensor.is_meta


def _cannot_move(slot: Slot) -> bool:
    return slot.tensor.is_meta and slot.kind != ATTRIBUTE


class Policy(NamedTuple):
    """All that differs between the ways to load."""

    draws: tuple[str, ...] = NON_PARAMETERS  # the kinds of slot that may get fresh random values
    initialises: Which = _none  # the parameters that get their constructor's initialisation
    awaits: Which = _none  # the slots whose values come later, and that are left alone
    raises: Which = _none  # the slots that are an error if they are left. The others are checked at the first forward.
    is_use: bool = False  # the weights are needed now, so those that `allow` names are initialised
    is_final: bool = False  # no later load is expected, so buffers do not wait for the weights


# The user may yet fill what is random, or load it.
TO_EMPTY = Policy(draws=(), is_final=True)
LOAD_STATE_DICT = Policy(draws=(NON_PERSISTENT, ATTRIBUTE))
REQUANTIZE = LOAD_STATE_DICT._replace(is_final=True)
FIRST_FORWARD = Policy(is_use=True)
MOVE = Policy(raises=_cannot_move)
DISPATCH = MOVE._replace(is_final=True)
RESTORE = Policy(raises=_every)
# Weights that a library would leave on meta are trained ones that the checkpoint lacks.
PRETRAINED = Policy(initialises=_is_real, raises=_every, is_final=True)
PRETRAINED_WITH_NEW_WEIGHTS = PRETRAINED._replace(initialises=_every)
# The rest comes from a broadcast, an offload folder or a second checkpoint.
PARTIAL = Policy(awaits=lambda slot: slot.kind in SAVED, is_final=True)
LEAVE_EMPTY = Policy(awaits=_every)


class Repair:
    def __init__(
        self,
        model: nn.Module,
        policy: Policy,
        *,
        device: torch.device | None = None,
        device_map: Mapping[str, Any] | None = None,
        fetch: Callable[[Iterable[str]], Mapping[str, Tensor]] | None = None,
        twin: Callable[[], list[Slot]] | None = None,
        recurse: bool = True,
        modules: list[nn.Module] | None = None,
    ) -> None:
        """`fetch` reads names from the checkpoint, and `twin` gives the slots of a second build.

        `modules` spares a walk where the caller has made one.
        """
        self.model, self.policy, self.device, self.device_map = model, policy, device, device_map
        self.fetch, self.twin, self.recurse, self.modules = fetch, twin, recurse, modules
        self._accepted: set[int] = set()
        call = loader_call.current()
        self.where = loader_call.where(model, call and call.source)
        with plain_torch():
            holders: Holders = {}
            self.before = slots(model, recurse=recurse, holders=holders)
            first_use.release(slot.tensor for slot in self.before)
            classes = set(map(type, modules or all_modules(model) if recurse else [model]))
            self.in_closures = closures.search(model, self.before, holders, classes)
            self.ties = Ties(self.before)
            # Holding the real weights of a model would double the memory of the load.
            self.before = [s if s.tensor.is_meta or s.kind not in SAVED else s.holding(None) for s in self.before]

    def finish(
        self,
        *,
        awaited: Which = _none,
        loaded: Collection[str] = (),
        done: Iterable[Finding] = (),
        walks_again: bool = False,
    ) -> list[Slot]:
        """Returns the slots that are left unfilled.

        `loaded` names tensors that the load has written, and `done` has the caller's own repairs, for the log.
        `walks_again` is for a load that may have added slots.
        """
        with plain_torch():
            findings = [*done, *self.ties.retie()]
            unfilled = self._look(loaded, walks_again)
            if followed := follow_replaced(unfilled):
                findings += followed
                unfilled = self._look(loaded, walks_again)
        waiting = [slot for slot in unfilled if awaited(slot) or self._is_awaited(slot)]
        excused = {id(slot.tensor) for slot in waiting}
        due = [slot for slot in unfilled if id(slot.tensor) not in excused]
        accepted = list(filter(self._is_accepted, due))
        self._accepted = {id(slot.tensor) for slot in accepted}
        warned = findings_for((s for s in accepted if not is_named(s.name, allowances.patterns_for(s))), self.where)
        if (due or self.in_closures.tensors) and self._has_somewhere_to_go():
            device_of = (
                device_finder(self._weights(), self.device_map) if self.device is None else lambda _: self.device
            )
            if repairs := self._fill(due, device_of):
                with plain_torch():
                    findings += repairs + self.ties.retie()
                    due = [slot for slot in map(Slot.now, due) if lacks_value(slot.tensor)]
            due = unfilled_slots(self.model, due)  # a twin may have shown that one is meant for meta
        with unobserved():
            hand_over_all(self.before)
        hidden = [slot for slot in (*self.in_closures.tensors, *self.in_closures.unfillable) if slot.tensor.is_meta]
        left = due + waiting + hidden
        forward_check.watch(self.model, left, (None if left else self.modules) if self.recurse else [self.model])
        loader_call.log(self.model, findings)
        for listener in list(to_empty_listeners) if self.policy is TO_EMPTY else ():
            listener(self.model, findings)
        allowances.remember(left)
        allowances.refuse_unfilled(filter(self.policy.raises, due), self.where)
        refuse(warned, [EVERYTHING])
        return left

    def _look(self, loaded: Collection[str], walks_again: bool) -> list[Slot]:
        """The unfilled slots. A healthy load needs no second walk of the model."""
        forward_check.find_copied_markers(self.before, loaded)
        lacking = [s.holding(t) for s in self.before if (t := s.current()) is not None and lacks_value(t)]
        if walks_again or any(slot.kind in SAVED for slot in lacking):  # a quantizer may have replaced their modules
            lacking = slots(self.model, recurse=self.recurse)
        return unfilled_slots(self.model, lacking)

    def _weights(self) -> Iterator[Slot]:
        return (s.holding(t) for s in self.before if s.kind == PARAMETER and (t := s.current()) is not None)

    def _is_awaited(self, slot: Slot) -> bool:
        return self.policy.awaits(slot) or place_of(self.device_map, slot.name) == "meta"

    def _is_accepted(self, slot: Slot) -> bool:
        """Whether this is a weight that would be refused, but for `allow`."""
        if slot.kind != PARAMETER or self.policy.initialises(slot):
            return False
        if self.policy.raises(slot):
            return matches(slot.name, allowances.patterns_for(slot))
        return self.policy.is_use and is_named(slot.name, allowances.patterns_for(slot))

    def _initialises(self, slot: Slot) -> bool:
        return id(slot.tensor) in self._accepted or self.policy.initialises(slot)

    def _has_somewhere_to_go(self) -> bool:
        """A model whose weights are all on meta stays there."""
        on_meta = (slot.tensor.is_meta for slot in self._weights())
        stays = next(on_meta, False) and all(on_meta)
        return self.policy is not LEAVE_EMPTY and (self.policy.is_final or not stays)

    def _fill(self, due: list[Slot], device_of: DeviceOf) -> list[Finding]:
        with plain_torch():
            repairs = self._fetch([slot for slot in due if slot.kind in SAVED and slot.tensor.is_meta], device_of)
            due = [slot for slot in map(Slot.now, due) if lacks_value(slot.tensor)] if repairs else due
            weights = {id(storage_of(slot.tensor)) for slot in due if slot.kind == PARAMETER}
            wanted = [slot for slot in due if self._may_compute(slot, weights)]
            # Where there is a twin to be had, parameters were made for real, and only it knows if they were filled.
            recipes = [(slot, None if slot.kind == PARAMETER and self.twin else recipe_of(slot)) for slot in wanted]
            unrecorded = [slot for slot, recipe in recipes if recipe is None]
            repairs += ask_modules([slot for slot in unrecorded if slot.kind == NON_PERSISTENT], device_of)
            unrecorded = [slot for slot in map(Slot.now, unrecorded) if lacks_value(slot.tensor)]
            enclosed = [(slot, recipe_of(slot)) for slot in self.in_closures.tensors if slot.tensor.is_meta]
        is_hopeless = any(slot.kind == PARAMETER and not self._initialises(slot) for slot in due)
        if unrecorded and self.twin and not is_hopeless:
            recipes += recipes_from(self.twin(), unrecorded)
        provable = [
            (slot, recipe)
            for slot, recipe in recipes
            # A saved tensor that its constructor leaves uninitialised has no value to give.
            if recipe is not None and (recipe.step is not None or slot.kind not in SAVED)
            if not recipe.is_drawn or slot.kind in (PARAMETER, *self.policy.draws)
        ]
        provable += [(slot, recipe) for slot, recipe in enclosed if recipe and recipe.step and not recipe.is_drawn]
        return repairs + fill(provable, device_of)

    def _may_compute(self, slot: Slot, weights: set[int]) -> bool:
        if slot.kind == PARAMETER:
            return self._initialises(slot)
        # A view of a weight comes back with that weight, and saved buffers may come with the weights that are due.
        may_come = slot.kind in SAVED and weights and not self.policy.is_final
        storage = storage_of(slot.tensor)  # None for every DTensor
        return not (may_come or (storage is not None and id(storage) in weights))

    def _fetch(self, unfilled: list[Slot], device_of: DeviceOf) -> list[Finding]:
        values = self.fetch(slot.name for slot in unfilled) if self.fetch and unfilled else {}
        found = [slot for slot in unfilled if slot.name in values and values[slot.name].shape == slot.tensor.shape]
        delivered = {id(s.tensor): deliver(s.tensor, values[s.name].to(device_of(s))) for s in found}
        for slot in unfilled:
            if id(slot.tensor) in delivered:
                slot.put(delivered[id(slot.tensor)])
        return [Finding("restored", slot.name, "left on the meta device, read from the checkpoint") for slot in found]
