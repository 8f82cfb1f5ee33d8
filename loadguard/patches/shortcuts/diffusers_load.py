"""diffusers is slow to set a weight."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn

from loadguard.core.model.slots import locate
from loadguard.patches.arguments import Kwargs
from loadguard.patches.shortcuts.torch_load import assign_one

_PLAIN_ARGUMENTS = frozenset(
    {"model", "state_dict", "device", "dtype", "keep_in_fp32_modules", "model_name_or_path", "unexpected_keys"}
)


def set_weights(call: Kwargs) -> Kwargs:
    """Set the ordinary weights, and return the arguments of `load_model_dict_into_meta` for the rest."""
    if not _is_plain(call):
        return call
    model, dtype = call["model"], call.get("dtype")
    rest = {name: value for name, value in call["state_dict"].items() if not _set_weight(model, name, value, dtype)}
    return {**call, "model": model if rest else nn.Module(), "state_dict": rest}


def _is_plain(call: Kwargs) -> bool:
    """Whether every weight goes to the CPU, in one dtype."""
    given = {name for name, value in call.items() if value is not None} - _PLAIN_ARGUMENTS
    has_one_dtype = not call.get("keep_in_fp32_modules") or call.get("dtype") in (None, torch.float32)
    return not given and has_one_dtype and str(call.get("device") or "cpu") == "cpu"


def _set_weight(model: nn.Module, name: str, value: Any, dtype: torch.dtype | None) -> bool:
    module, key = locate(model, name)
    old = None if module is None else module._parameters.get(key)
    # With no dtype, some releases cast to float32 and others to that of the parameter.
    if module is None or old is None or vars(old) or (dtype is None and old.dtype != torch.float32):
        return False
    is_ordinary = type(value) is Tensor and value.is_cpu and value.is_floating_point() and value.is_contiguous()
    return is_ordinary and assign_one(module, key, value.to(dtype or torch.float32))
