"""Quantised codes whose scales lie beside them in a checkpoint. Cast to floats alone, they are not the weights."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from loadguard.core.saved_tensors import Entry, entry_of
from loadguard.refusal import allowed_patterns, is_named
from loadguard.report import Finding

# Key of a tensor that is needed to decode `weight`. Those of activations and of the attention cache are not.
_DECODES = re.compile(
    r"(weight[._]_?(\w*scale\w*|zero\w*|absmax|offset)|scale_weight|pre_quant_scale|scales?|SCB|q?zeros)$"
)
_MULTIPLIES = ("weight_scale", "scale_weight")  # in every format that has these names
_LONGEST_ENDING = 64


class Scaled(NamedTuple):
    key: str  # of the codes
    scales: list[str]
    is_certain: bool  # the weight is the codes times their one scale


def unused_scales(unused: Iterable[Any], entry: Callable[[str], Entry | None]) -> list[Scaled]:
    """The codes that these unused keys belong to. A key that `allow` names is left out."""
    patterns = allowed_patterns()
    by_codes: dict[str, list[str]] = {}
    for key in (key for key in unused if isinstance(key, str)):
        if (found := _DECODES.search(key, max(0, len(key) - _LONGEST_ENDING))) and not is_named(key, patterns):
            module = key[: found.start()]
            if module[-1:] in ("", "."):
                by_codes.setdefault(f"{module}weight", []).append(key)
    scaled = []
    for key, scales in by_codes.items():
        if (codes := entry(key)) and codes.code:
            scale = entry(scales[0]) if len(scales) == 1 and scales[0].endswith(_MULTIPLIES) else None
            per_row = (*codes.shape[:1], *(1,) * (len(codes.shape) - 1))
            fits = scale is not None and not scale.code and (set(scale.shape) <= {1} or scale.shape == per_row)
            scaled.append(Scaled(key, scales, fits and codes.code == "float8"))
    return scaled


def decoded(codes: Tensor, scale: Tensor, dtype: torch.dtype) -> Tensor:
    factor = scale.to(codes.device, torch.float32)
    return (codes.float() * (factor.reshape(()) if factor.numel() == 1 else factor)).to(dtype)


def holds_floats(dtype: torch.dtype) -> bool:
    return dtype.is_floating_point and dtype.itemsize > 1


def applied(scaled: Scaled) -> Finding:
    return Finding("scaled", scaled.key, "saved as fp8 codes, and multiplied by its scale")


def lost(scaled: Iterable[Scaled], where: str) -> list[Finding]:
    cause = "the scale of a quantised weight, which would be loaded as its bare codes"
    remedy = "Load it with the quantisation library that wrote it, or dequantise the checkpoint."
    return [Finding("unmatched", key, cause, remedy, where) for each in scaled for key in each.scales]


def in_state(unused: Iterable[Any], state: Mapping[str, Any]) -> list[Scaled]:
    return unused_scales(unused, lambda key: entry_of(state.get(key)))
