"""Keep buffers, tensor attributes and ties through `to_empty`, `.to("meta")` and casts on meta."""

from __future__ import annotations

import weakref
from typing import Any

import torch
from torch import Tensor, nn

from loadguard.core import canary, guard
from loadguard.core.assign import is_torchs_own
from loadguard.core.hidden import restore_hidden
from loadguard.core.holes import find_holes, hole_findings, lacks_value, recipe_of
from loadguard.core.load import note_repairs
from loadguard.core.log import entry_of, ref_of, stand_in
from loadguard.core.record import Recorder
from loadguard.core.repair import mend
from loadguard.core.slots import ATTRIBUTE, BUFFER, PARAMETER, Holders, Slot, slots
from loadguard.core.tensors import empty_like, plain_torch, storage_of
from loadguard.core.ties import Ties
from loadguard.patches._calls import Args, Function, Kwargs
from loadguard.report import load_error_like

# People move a model to meta to free its memory, and a quantized model keeps its weights in saved buffers.
_KEPT_SAVED_BUFFER_BYTES = 1 << 20
_NO_DATA = "Cannot copy out of meta tensor"  # which some callers look for


def to_empty(wrapped: Function, model: nn.Module, args: Args, kwargs: Kwargs) -> Any:
    device, recurse = kwargs.get("device"), kwargs.get("recurse", True)
    target = None if device is None else torch.device(device)
    before = _Before(model, recurse, target)
    if device is not None and not args and kwargs.keys() <= {"device", "recurse"} and is_torchs_own(wrapped):
        result = model._apply(lambda tensor: empty_like(tensor, device), recurse=recurse)
    else:
        result = wrapped(*args, **kwargs)
    before.carry_over()
    return result


def apply(original: Function, switch: Any) -> Function:
    def _apply(self: nn.Module, fn: Function, *args: Any, **kwargs: Any) -> Any:
        if not switch.on or type(fn) is _Conversion or torch.compiler.is_compiling():
            return original(self, fn, *args, **kwargs)
        conversion = _Conversion(fn, self, kwargs.get("recurse", args[0] if args else True))
        try:
            result = original(self, conversion, *args, **kwargs)
        except NotImplementedError as error:
            if _NO_DATA not in str(error) or not _catch_up(self, error):
                raise
            result = original(self, conversion, *args, **kwargs)
        if conversion.before is not None:
            conversion.before.carry_over()
        return result

    return _apply


def _catch_up(model: nn.Module, error: NotImplementedError) -> bool:
    """A move has met a meta tensor. True if the model was loaded by hand, and is whole now."""
    if not guard.enabled or all(weight.is_meta for weight in model.parameters()):
        return False
    held, holes = guard.catch_up(model)
    if stuck := [slot for slot in holes if slot.tensor.is_meta and slot.kind != ATTRIBUTE]:
        raise load_error_like(error, hole_findings(stuck, f"{_NO_DATA} in {type(model).__name__}")) from error
    return not any(slot.now().tensor.is_meta for slot in held if slot.kind != ATTRIBUTE)


class _Conversion:
    """The function that `_apply` hands down the tree. It carries what is known of each tensor over to its successor."""

    def __init__(self, convert: Function, model: nn.Module, recurse: bool) -> None:
        self.convert, self.model, self.recurse = convert, model, recurse
        self.before: _Before | None = None

    def __call__(self, tensor: Tensor) -> Tensor:
        new = self.convert(tensor)
        if new is tensor or not isinstance(new, Tensor):
            return new
        if not new.is_meta:
            if not tensor.is_meta and canary.copy_mark(tensor, new):
                guard.pass_on(tensor, new)
        elif not tensor.is_meta:
            # Only now is it known that the model is going to meta. This is its first tensor to do so.
            self.before = self.before or _Before(self.model, self.recurse, None)
        else:
            if not isinstance(tensor, nn.Parameter) and entry_of(storage_of(new)) is None and ref_of(tensor):
                with Recorder():
                    new = self.convert(tensor)
            guard.pass_on(tensor, new)
        return new


class _Before:
    """A model's buffers and ties before their data is dropped."""

    def __init__(self, model: nn.Module, recurse: bool, device: torch.device | None) -> None:
        self.model, self.recurse = model, recurse
        self.device = None if device is None or device.type == "meta" else device  # if it goes to a real one
        with plain_torch():
            holders: Holders = {}
            held = slots(model, recurse=recurse, holders=holders)
            self.repairs = [] if self.device is None else restore_hidden(model, held, holders, self.device)
            self.ties = Ties(held)
            # These may be tied to a module that gets its memory in another call.
            self.shared = [
                s for s in held if s.kind == PARAMETER and s.tensor.is_meta and guard.is_in_several_places(s.tensor)
            ]
        self.buffers = {slot.name: slot.tensor for slot in held if slot.kind not in (PARAMETER, ATTRIBUTE)}

    def carry_over(self) -> None:
        device = self.device
        with plain_torch():
            held = slots(self.model, recurse=self.recurse)
            views = {view.name for view in self.ties.views}
            successors: dict[int, Tensor] = {}
            for slot in held:
                if slot.kind == PARAMETER or (slot.name in views and slot.kind != ATTRIBUTE):
                    canary.plant(slot.tensor)
                elif (old := self.buffers.get(slot.name)) is not None:
                    if id(old) not in successors:
                        successors[id(old)] = _successor(slot, old)
                    slot.put(successors[id(old)])
            repairs = self.repairs + self.ties.retie([slot.now() for slot in held])
            for old in self.shared if device is not None else ():
                _share_successor(old)
            held = slots(self.model, recurse=self.recurse)
            if device is None:
                holes = find_holes(self.model, held)
            else:
                mended, holes = mend(self.model, held, device_of=lambda _: device)
                repairs += mended
            if self.recurse:
                guard.arm(self.model, holes)
            else:
                guard.watch_each(holes)
        note_repairs(self.model, repairs)


def _share_successor(old: Slot) -> None:
    """Give all the holders of a meta parameter the memory that the first of them got."""
    new, storage = old.now().tensor, storage_of(old.tensor)
    if new is old.tensor or storage is None:
        return
    successors = vars(storage).setdefault("_loadguard_successors", weakref.WeakValueDictionary())
    first = successors.setdefault(id(old.tensor), new)
    if type(first) is type(new) and (first.shape, first.dtype, first.device) == (new.shape, new.dtype, new.device):
        old.put(first)


def _successor(slot: Slot, old: Tensor) -> Tensor:
    """What should stand in the place of buffer `old`, where torch has put an empty tensor."""
    new = slot.tensor
    if lacks_value(old):
        recipe = recipe_of(old)
        if old.is_meta and old.dtype == new.dtype and (new.is_meta or (recipe and not recipe.is_drawn)):
            return old  # with its log, and the storage that it may share
        # What cannot be marked stays on meta, where it is still seen to have no value.
        is_tracked = canary.plant(new, recipe) or slot.kind == BUFFER or not new.numel()
        return new if is_tracked else old
    if not new.is_meta:
        return old.to(new.device)
    if storage_of(old) is None or (slot.kind == BUFFER and old.nbytes > _KEPT_SAVED_BUFFER_BYTES):
        return new
    return stand_in(old.to(new.dtype))
