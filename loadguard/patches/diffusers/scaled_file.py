"""A single file with fp8 codes and their scales. diffusers' converters drop the scales, so they are applied before."""

from __future__ import annotations

import copy
from collections.abc import Mapping
from typing import Any

import torch

from loadguard.core import scales
from loadguard.core.loading.loader_call import LoaderCall, where
from loadguard.core.tensors import plain_torch
from loadguard.refusal import refuse


def decoded(call: LoaderCall, cls: type, state: Any) -> Any:
    """`state` itself if it has no such codes, or if the caller has asked for a quantised model."""
    dtype = call.options.get("dtype") or call.options.get("torch_dtype")
    dtype = dtype if isinstance(dtype, torch.dtype) else torch.float32
    if not isinstance(state, Mapping) or call.options.get("quantization_config") or not scales.holds_floats(dtype):
        return state
    if not (found := scales.in_state(state, state)):
        return state
    place = where(cls, call.source)
    refuse(scales.lost((each for each in found if not each.is_certain), place))
    result = copy.copy(state) if isinstance(state, dict) else dict(state)  # diffusers keeps metadata on its dict
    with plain_torch():
        for each in (each for each in found if each.is_certain):
            result[each.key] = scales.decoded(state[each.key], result.pop(each.scales[0]), dtype)
            call.findings.append(scales.applied(each)._replace(where=place))
    return result
