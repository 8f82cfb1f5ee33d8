"""The entries of a state dict that hold no value: where the offloaded ones have theirs, and why the rest have none."""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from typing import Any

from torch import Tensor, nn

from loadguard.core.loading.forward_check import find_copied_markers
from loadguard.core.model import markers
from loadguard.core.model.slots import BUFFER, SAVED, Slot, all_modules, modules, slots
from loadguard.core.model.unfilled import lacks_value
from loadguard.core.saving import offload_files
from loadguard.core.tensors import plain_torch, storage_of
from loadguard.refusal import refuse
from loadguard.report import Finding

Reader = Callable[[], Tensor]

_NO_VALUE = "so there is no value to save"
_LOAD_IT = "Load or initialise it first."
_GATHER_IT = "Pass the gathered weights as state_dict=, or save inside deepspeed.zero.GatheredParameters."


def is_partitioned(tensor: Tensor) -> bool:
    """Whether ZeRO-3 has left an empty tensor in its place."""
    return bool(getattr(tensor, "ds_numel", 0)) and not tensor.numel()


def has_partitions(model: nn.Module) -> bool:
    return any(map(is_partitioned, model.parameters()))


def may_lack_values(model: nn.Module, state: Mapping[str, Any] | None = None) -> bool:
    """False for an ordinary model and an ordinary state dict that is to be saved for it. Runs none of its code."""
    were_marked = markers.were_placed
    if state and any(
        isinstance(value, Tensor) and (not value.numel() or lacks_value(value)) for value in state.values()
    ):
        return True
    for module in all_modules(model):
        own = module.__dict__
        if "_diffusers_hook" in own:
            return True
        for held in (own["_parameters"], own["_buffers"]):
            for tensor in held.values():
                if tensor is not None and (tensor.is_meta or "ds_numel" in tensor.__dict__):
                    return True
                if were_marked and tensor is not None and (module._forward_pre_hooks or markers.is_unfilled(tensor)):
                    return True
    return False


class MissingValues:
    """Of `state`, which is to be saved for `model`. Its keys need not be the model's names."""

    def __init__(self, model: nn.Module, state: Mapping[str, Any], ignored: Collection[str] = ()) -> None:
        self.offloaded: dict[str, Reader] = {}
        self.findings: list[Finding] = []
        with plain_torch():
            held = [slot for slot in slots(model, attributes=False) if slot.kind in SAVED]
            find_copied_markers(held)
            by_name, by_storage = {slot.name: slot for slot in held}, {id(storage_of(s.tensor)): s for s in held}
            by_storage.pop(id(None), None)
            readers = dict(_readers(model, by_name))
            is_zero3 = any(is_partitioned(slot.tensor) for slot in held)
            for key, value in state.items():
                if not isinstance(value, Tensor) or nn.parameter.is_lazy(value) or key in ignored:
                    continue
                owner = by_storage.get(id(storage_of(value)))
                slot = owner or by_name.get(key)
                if slot and id(slot.tensor) in readers and (value.is_meta or (owner and not slot.tensor.is_meta)):
                    self.offloaded[key] = readers[id(slot.tensor)]
                elif not value.numel():
                    if is_partitioned(slot.tensor) if slot else is_zero3:
                        self._note("partitioned", key, "a ZeRO-3 partition that was not gathered", _GATHER_IT)
                elif lacks_value(value) and not _is_being_filled(slot, value):
                    kind = "meta" if value.is_meta else "unfilled"
                    self._note(kind, key, "on the meta device" if value.is_meta else "uninitialised memory", _LOAD_IT)
        self.findings = [finding._replace(where=type(model).__name__) for finding in self.findings]

    def _note(self, kind: str, key: str, state: str, remedy: str) -> None:
        self.findings.append(Finding(kind, key, f"{state}, {_NO_VALUE}", remedy))

    def fetch_into(self, state: dict[str, Any]) -> None:
        """Tied weights stay one tensor, so the library treats them as it does in a model that is in memory."""
        fetched: dict[int, Tensor] = {}
        with plain_torch():
            for key, read in self.offloaded.items():
                if id(read) not in fetched:
                    fetched[id(read)] = read().detach().to("cpu", state[key].dtype)
                state[key] = fetched[id(read)]


def refuse_to_save(findings: Iterable[Finding]) -> None:
    found = list(findings)
    refuse(found, fails_anyway=any(finding.kind == "meta" for finding in found))


def _is_being_filled(slot: Slot | None, value: Tensor) -> bool:
    return slot is not None and slot.kind == BUFFER and markers.is_partly_written(value)


def _readers(model: nn.Module, by_name: Mapping[str, Slot]) -> Iterator[tuple[int, Reader]]:
    """How each offloaded tensor, by its id, gets its value."""
    yield from offload_files.readers(model).items()
    for prefix, module in modules(model):
        for hook in _offload_hooks(vars(module).get("_hf_hook")):
            for slot in slots(module, recurse=hook.place_submodules, attributes=False):
                if slot.tensor.is_meta and prefix + slot.name in by_name:
                    yield id(slot.tensor), functools.partial(hook.weights_map.__getitem__, slot.name)


def _offload_hooks(hook: Any) -> Iterator[Any]:
    if getattr(hook, "offload", False) is True:
        yield hook
    for inner in getattr(hook, "hooks", ()):
        yield from _offload_hooks(inner)
