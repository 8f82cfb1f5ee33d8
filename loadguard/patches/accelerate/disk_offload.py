"""Make sure that every tensor of a dispatched model is in memory, or fetched by a hook for each call."""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn

from loadguard.core.loading import forward_check, loader_call
from loadguard.core.loading.repair import DISPATCH, Repair
from loadguard.core.model.fill import deliver, place_of
from loadguard.core.model.slots import PARAMETER, SAVED, Slot, slots
from loadguard.core.model.unfilled import offloaded_modules, unfilled_slots
from loadguard.core.tensors import META, like, plain_torch, same_values
from loadguard.patches.arguments import Args, Function, Kwargs, named
from loadguard.report import Finding


def dispatch_model(wrapped: Function, _: None, args: Args, kwargs: Kwargs) -> Any:
    call = named(wrapped, args, kwargs)
    model, device_map = call["model"], call["device_map"]
    uses_disk = "disk" in device_map.values()
    if (repair := loader_call.repair_of(model)) is not None:
        repair.place(device_map)
        repair.finish(awaited=lambda s: s.kind in SAVED and s.tensor.is_meta and place_of(device_map, s.name) == "disk")
        if repair.is_whole and not uses_disk:
            return wrapped(*args, **kwargs)
    with plain_torch():
        offloaded = {*(_complete_offload(call) if uses_disk else ()), *(call.get("state_dict") or ())}
        is_whole = not unfilled_slots(model, slots(model, attributes=forward_check.may_be_unfilled(model)))
    if is_whole:
        return _with_every_weight_fetched(wrapped(**call))
    Repair(model, DISPATCH, device_map=dict.fromkeys(offloaded, "meta") | _on_meta(device_map)).finish()
    result = _with_every_weight_fetched(wrapped(**call))
    with plain_torch():
        forward_check.watch(model, unfilled_slots(model, slots(model)))
    return result


def _with_every_weight_fetched(model: nn.Module) -> nn.Module:
    """A hook passes over a weight that its module holds a second time, which would stay on meta for the first call."""
    offloaded, seen = offloaded_modules(model), set()
    with plain_torch():
        for slot in slots(model, attributes=False) if offloaded else ():
            if slot.kind == PARAMETER and id(slot.module) in offloaded and slot.tensor.is_meta:
                if (id(slot.module), id(slot.tensor)) in seen:
                    slot.put(like(slot.tensor, slot.tensor.detach()))
                    if (repair := loader_call.repair_of(model)) is not None:
                        repair.ties.release({slot.name})
                seen.add((id(slot.module), id(slot.tensor)))
    return model


def _on_meta(device_map: Mapping[str, Any]) -> dict[str, str]:
    """Nothing but which modules stay on meta: accelerate moves the others itself."""
    return {name: "meta" if str(place) == "meta" else "" for name, place in device_map.items()}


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
            loader_call.log(model, [Finding("restored", slot.name, "no hook fetches it from disk, kept in memory")])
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
