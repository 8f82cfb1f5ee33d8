"""Taking the fingerprint of a loaded model, one tensor at a time."""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any

import torch

from loadguard.cli.fingerprint import COMPUTED_KINDS, STORED_KINDS, Entry, Fingerprint
from loadguard.cli.fingerprint.digest import digest_of
from loadguard.cli.fingerprint.sketch import sketch
from loadguard.cli.output import Progress
from loadguard.core.loading.audit import components
from loadguard.core.model.slots import Slot, slots
from loadguard.core.model.unfilled import is_recomputed


def held_by(model_or_pipeline: Any) -> dict[str, Slot]:
    return {
        f"{component}/{slot.name}" if component else slot.name: slot
        for component, module in components(model_or_pipeline).items()
        for slot in slots(module)
        if not is_recomputed(slot)  # stale until the next forward
    }


def take(model_or_pipeline: Any, model: str, versions: dict[str, str]) -> Fingerprint:
    held = held_by(model_or_pipeline)
    names_of: dict[Hashable, list[str]] = {}
    for name, slot in held.items():
        names_of.setdefault(_identity(slot.tensor), []).append(name)
    progress = Progress("reading tensors", sum(held[names[0]].tensor.numel() for names in names_of.values()))
    tensors = {}
    for names in names_of.values():
        tensor = held[names[0]].tensor
        digest, quantiser = digest_of([tensor]), _quantiser_state(held[names[0]])
        is_computed = all(held[name].kind in COMPUTED_KINDS for name in names)
        summary = sketch(tensor.detach().cpu()) if is_computed and _may_be_rounded(tensor) else None
        dtype = str(tensor.dtype).removeprefix("torch.")
        tensors.update(
            {name: Entry(held[name].kind, tuple(tensor.shape), dtype, digest, summary, quantiser) for name in names}
        )
        progress.advance(tensor.numel())
    # Whether two computed tensors share their memory changes nothing that a model does.
    stored = (sorted(name for name in names if held[name].kind in STORED_KINDS) for names in names_of.values())
    return Fingerprint(model, versions, tensors, sorted(names for names in stored if len(names) > 1))


def _is_plain(tensor: Any) -> bool:
    return tensor.layout == torch.strided and not hasattr(tensor, "__tensor_flatten__")


def _identity(tensor: Any) -> Hashable:
    if _is_plain(tensor) and tensor.numel() and not tensor.is_meta:
        return tensor.device, tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype
    return id(tensor)


def _may_be_rounded(tensor: Any) -> bool:
    is_inexact = tensor.is_floating_point() or tensor.is_complex()
    return bool(is_inexact and _is_plain(tensor) and tensor.numel() and not tensor.is_meta)


def _quantiser_state(slot: Slot) -> str | None:
    """bitsandbytes keeps scales on the weight, or for 8 bits on the layer, where no walk of the model finds them."""
    if state := getattr(slot.tensor, "quant_state", None):
        packed = state.as_dict(packed=False)
        return digest_of(value for _, value in sorted(packed.items()) if isinstance(value, torch.Tensor))
    scales = (getattr(owner, "SCB", None) for owner in (slot.tensor, getattr(slot.module, "state", None)))
    found = [each for each in scales if isinstance(each, torch.Tensor)] if slot.tensor.dtype == torch.int8 else []
    return digest_of(found[:1]) if found else None


def is_quantised(model_or_pipeline: Any) -> bool:
    for module in (module for root in components(model_or_pipeline).values() for module in root.modules()):
        weights = module.parameters(recurse=False)
        if any(each.element_size() == 1 or hasattr(each, "quant_state") or not _is_plain(each) for each in weights):
            return True
        if "_packed_params" in module._modules or "qweight" in module._buffers:  # torch's own, and GPTQ and AWQ
            return True
    return False
