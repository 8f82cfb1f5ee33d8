"""The one wrapper of accelerate's `load_checkpoint_in_model`, which leaves the model whole."""

from __future__ import annotations

import contextlib
from typing import Any

import torch
from torch import nn

from loadguard.core.loading.loader_call import LoaderCall, where
from loadguard.core.loading.loader_repair import LoaderRepair
from loadguard.core.loading.repair import PARTIAL
from loadguard.core.model.slots import SAVED, slots
from loadguard.gates import is_on
from loadguard.patches import damaged_checkpoint, pretrained
from loadguard.patches.arguments import Args, Function, Kwargs, named


def load_checkpoint(wrapped: Function, _: None, args: Args, kwargs: Kwargs) -> Any:
    arguments = named(wrapped, args, kwargs)
    model, source = arguments["model"], arguments["checkpoint"]
    call = LoaderCall(source, repairs_tensors=is_on("accelerate-checkpoint"), fits_files=True)
    if call.repairs_tensors and arguments.get("device_map") is None and _has_nowhere_to_go(model):
        arguments["device_map"] = {"": "cpu"}

    def load() -> Any:
        checks = (damaged_checkpoint.check_index,)
        repair = LoaderRepair(call, model, PARTIAL, checks=checks, device_map=arguments.get("device_map"))
        repair.is_only_checkpoint = False
        return wrapped(**arguments)

    is_explained = is_on("damaged-checkpoint")
    with damaged_checkpoint.explained(where(model, source), source) if is_explained else contextlib.nullcontext():
        return call.run(load)


def read_file(wrapped: Function, _: None, args: Args, kwargs: Kwargs) -> Any:
    return pretrained.read_file(wrapped, args, kwargs)


def _has_nowhere_to_go(model: nn.Module) -> bool:
    """With no map and no real tensor, torch asks the process group for a device, and fails if there is none."""
    has_group = torch.distributed.is_available() and torch.distributed.is_initialized()
    return not has_group and all(slot.tensor.is_meta for slot in slots(model, attributes=False) if slot.kind in SAVED)
