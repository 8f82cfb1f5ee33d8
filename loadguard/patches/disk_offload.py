"""Make sure that every tensor of a dispatched model is in memory, or fetched by a hook for each call."""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn

from loadguard.core import guard, load
from loadguard.core.holes import find_holes, hole_findings
from loadguard.core.repair import deliver, device_finder, mend
from loadguard.core.slots import ATTRIBUTE, NON_PARAMETERS, PARAMETER, SAVED, Slot, slots
from loadguard.core.subject import place_of
from loadguard.core.tensors import META, like, plain_torch, same_values
from loadguard.patches._calls import Args, Function, Kwargs, named
from loadguard.report import Finding, LoadError


def dispatch_model(wrapped: Function, _: None, args: Args, kwargs: Kwargs) -> Any:
    call = named(wrapped, args, kwargs)
    model, device_map = call["model"], call["device_map"]
    running = load.current()
    subject = running.subject_of(model) if running else None
    if subject is not None:
        subject.device_map = device_map
        subject.finish(before_offload=True)
        if subject.is_whole and "disk" not in device_map.values():
            return wrapped(*args, **kwargs)
    with plain_torch():
        offloaded = _complete_offload(call) if "disk" in device_map.values() else set()
        held = [s for s in slots(model) if s.name not in offloaded and place_of(device_map, s.name) != "meta"]
        repairs, holes = mend(model, held, draw=NON_PARAMETERS, device_of=device_finder(held))
    load.note_repairs(model, repairs)
    if absent := [slot for slot in holes if slot.tensor.is_meta and slot.kind != ATTRIBUTE]:
        raise LoadError(hole_findings(absent, load.where(model, running and running.source)))
    result = wrapped(**call)
    with plain_torch():
        guard.arm(model, find_holes(model, slots(model)))
    return result


def _stored(call: Kwargs) -> Mapping[str, Tensor] | None:
    from accelerate.utils import OffloadedWeightsLoader

    folder, index = call.get("offload_dir"), call.get("offload_index")
    if index is None and (folder is None or not os.path.isfile(os.path.join(folder, "index.json"))):
        return None  # accelerate is about to write the folder from the model
    loader: Mapping[str, Tensor] = OffloadedWeightsLoader(call.get("state_dict"), folder, index, device="cpu")
    return loader


def _complete_offload(call: Kwargs) -> set[str]:
    """Adjust the model and `call`, and return the names that a hook will find a value for.

    Hooks fetch whole modules, and leave buffers out. Any other tensor that was sent to disk comes back into memory.
    """
    model, device_map = call["model"], call["device_map"]
    written = _stored(call)
    stored = {} if written is None else written
    on_disk = set(stored)
    held = [slot for slot in slots(model, attributes=False) if slot.kind in SAVED]
    tied: dict[int, list[Slot]] = {}
    for slot in held:
        tied.setdefault(id(slot.tensor), []).append(slot)
    offloaded, in_memory, extra = set(), {}, {}
    for slot in held:
        key = next((other.name for other in (slot, *tied[id(slot.tensor)]) if other.name in on_disk), None)
        is_hooked = place_of(device_map, slot.name.rpartition(".")[0]) == "disk"
        if is_hooked and (slot.kind == PARAMETER or call.get("offload_buffers")):
            if key is not None or not slot.tensor.is_meta:
                offloaded.add(slot.name)
                if written is not None and key != slot.name:
                    extra[slot.name] = slot.tensor.detach() if key is None else stored[key]
                elif written is not None and not slot.tensor.is_meta and len(tied[id(slot.tensor)]) > 1:
                    # The hook would take the tied tensor that is in memory for the one that it fetches.
                    if same_values(stored[slot.name].to(slot.tensor), slot.tensor):
                        extra[slot.name] = slot.tensor.detach()
                    else:
                        slot.put(like(slot.tensor, slot.tensor.detach().to(META)))
        elif key is not None and (slot.tensor.is_meta or place_of(device_map, slot.name) == "disk"):
            if id(slot.tensor) not in in_memory:
                in_memory[id(slot.tensor)] = deliver(slot.tensor, stored[key].clone())
            slot.put(in_memory[id(slot.tensor)])
            load.note_repairs(model, [Finding("restored", slot.name, "no hook fetches it from disk, kept in memory")])
    names = {slot.name for slot in held}
    call["device_map"] = {key: "cpu" if key in names and at == "disk" else at for key, at in device_map.items()}
    if extra:
        on_cpu = {s.name: s.now().tensor.detach() for s in held if place_of(call["device_map"], s.name) == "cpu"}
        call["state_dict"] = {**(call.get("state_dict") or on_cpu), **extra}
    return offloaded


def attach_offload_hooks(wrapped: Function, _: None, args: Args, kwargs: Kwargs) -> Any:
    call = named(wrapped, args, kwargs)
    # Tied weights are cached by address. Every meta tensor's is 0, so one weight would be fetched in place of another.
    (call.get("tied_params_map") or {}).pop(0, None)
    # MultiheadAttention reads the weights of its `out_proj` and never calls it, so that hook would never run.
    if isinstance(call["module"], nn.MultiheadAttention):
        call["preload_module_classes"] = [*(call.get("preload_module_classes") or ()), type(call["module"]).__name__]
    return wrapped(**call)
