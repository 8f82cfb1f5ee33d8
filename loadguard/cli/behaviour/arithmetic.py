"""Running a model so that its outputs depend on neither the CPU's 16-bit kernels nor torch's random numbers."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from loadguard.cli.fingerprint.sketch import noise

NARROW = (torch.float16, torch.bfloat16)

_DRAWS = {"randn": False, "randn_like": False, "rand": True, "rand_like": True}  # whether it is uniform
_CASTS = ("half", "bfloat16")
# These compute nothing, and widening their argument would copy a whole weight or lose a write.
_PASSED = frozenset(
    [
        "__get__",
        "__set__",
        "__len__",
        "__getitem__",
        "__setitem__",
        "__iter__",
        "size",
        "dim",
        "numel",
        "stride",
        "data_ptr",
        "element_size",
        "is_contiguous",
        "is_floating_point",
        "is_complex",
        "t",
        "transpose",
        "detach",
        "untyped_storage",
        "__hash__",
    ]
)
_VALUES_AT_ONCE = 2**20


class Repeatable(TorchFunctionMode):
    """Draws give fixed noise. With `widens`, each 16-bit tensor becomes float32 for as long as one call needs it.

    16-bit kernels differ between CPUs by percents, which would hide most real changes.
    """

    def __init__(self, widens: bool) -> None:
        super().__init__()
        self.widens = widens

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(function, "__name__", ""), kwargs or {}
        if not self.widens or name in _PASSED:
            result = function(*args, **kwargs)
        elif name in _CASTS:
            result = args[0].float()
        elif name == "embedding":
            result = _widened(function(*args, **kwargs))
        elif name == "linear" and not kwargs and args[1].dim() == 2 and args[1].numel() > _VALUES_AT_ONCE:
            result = _linear_in_parts(*args)
        else:
            kept = int(name.endswith("_") and not name.endswith("__"))  # written in place
            result = function(*args[:kept], *_widened(args[kept:]), **{k: _widened(v) for k, v in kwargs.items()})
        if name in _DRAWS and result.is_floating_point():
            values = noise(result.shape)
            result.copy_((values + 2) / 4 if _DRAWS[name] else values)
        return result


def _widened(value: Any) -> Any:
    if isinstance(value, Tensor):
        return value.float() if value.dtype in NARROW else value
    if type(value) in (list, tuple):
        return type(value)(map(_widened, value))
    return torch.float32 if isinstance(value, torch.dtype) and value in NARROW else value


def _linear_in_parts(features: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    features, rows = _widened(features), max(1, _VALUES_AT_ONCE // weight.shape[1])
    result = features.new_empty(*features.shape[:-1], len(weight))  # at once, or small parts would pin the freed ones
    for start in range(0, len(weight), rows):
        result[..., start : start + rows] = torch.nn.functional.linear(features, _widened(weight[start : start + rows]))
    return result if bias is None else result + _widened(bias)
