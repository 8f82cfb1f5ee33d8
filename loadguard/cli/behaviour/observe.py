"""Making one call, and sketching what it and each module inside it give."""

from __future__ import annotations

import contextlib
import functools
import itertools
import re
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from loadguard.cli.fingerprint import Sketch
from loadguard.cli.fingerprint.sketch import noise, output_sketch
from loadguard.core.loading.audit import components

OUTPUT_SUMS, MODULE_SUMS = 12, 2

_MODULE_VALUES = 2**16  # a module's sketch only explains, so a sample will do
_NUDGE = 2**-23  # about one rounding of float32
_INTERNAL = re.compile(r"past_key|cache|mems|^state$|loss|^hidden_states$|attentions$")


class NotANumber(ArithmeticError):
    pass


def sketches(result: Any, mask: Tensor | None) -> dict[str, Sketch]:
    """Padded rows apart from the first, and without their padding, at which outputs mean nothing."""
    found = dict(_arrays(result, ""))
    # Integers come from an argmax or a threshold, which a rounding can tip.
    found = {name: tensor for name, tensor in found.items() if tensor.is_floating_point()} or found
    parts: dict[str, Tensor] = {}
    for name, tensor in found.items():
        if mask is not None and tensor.dim() and len(tensor) == len(mask) > 1:
            tensor = _without_padding(tensor, mask)
            parts |= {name: tensor[:1], f"{name} with padding": tensor[1:]}
        else:
            parts[name] = tensor
    if undefined := [name for name, tensor in parts.items() if tensor.isnan().any()]:
        raise NotANumber(f"NaN in {undefined[0]}")
    if not parts:
        raise TypeError(f"the result, of type {type(result).__name__}, holds no tensor")
    return {name: output_sketch(tensor, OUTPUT_SUMS) for name, tensor in parts.items()}


def _arrays(value: Any, name: str, depth: int = 0) -> Iterator[tuple[str, Tensor]]:
    if isinstance(value, Tensor):
        if value.numel():
            dense = value if value.layout == torch.strided else value.to_dense()
            yield name or "output", torch.view_as_real(dense.resolve_conj()) if dense.is_complex() else dense
    elif hasattr(value, "__array_interface__"):  # numpy and PIL
        import numpy

        if (array := numpy.array(value)).dtype.kind in "biuf":
            yield from _arrays(torch.from_numpy(array), name)
    elif isinstance(value, float):
        yield name or "output", torch.tensor(value)
    elif depth < 4 and (entries := _entries(value)):
        if hasattr(value, "to_tuple"):  # a library's own, whose caches and nested extras change form freely
            nested = {key: item for key, item in entries.items() if not _INTERNAL.search(key)}
            entries = {key: item for key, item in nested.items() if hasattr(item, "shape")} or nested
        for key, item in entries.items():
            yield from _arrays(item, f"{name}.{key}" if name else str(key), depth + 1)


def _entries(value: Any) -> Mapping[Any, Any]:
    if isinstance(value, list | tuple):
        return dict(enumerate(value))
    return value if isinstance(value, Mapping) else vars(value) if hasattr(value, "__dataclass_fields__") else {}


def _without_padding(tensor: Tensor, mask: Tensor | None) -> Tensor:
    for shape in () if mask is None else (mask.shape, (mask.numel(),)):
        if mask is not None and tensor.shape[: len(shape)] == shape:
            padding = (mask == 0).reshape(*shape, *[1] * (tensor.dim() - len(shape)))
            return tensor.masked_fill(padding.to(tensor.device), 0)
    return tensor


@contextlib.contextmanager
def _hooked(model: Any, hook: Callable[..., Any], is_wanted: Callable[[nn.Module], bool]) -> Iterator[None]:
    with contextlib.ExitStack() as hooks:
        for component, root in components(model).items():
            for name, module in root.named_modules():
                if is_wanted(module) and not isinstance(module, torch.jit.ScriptModule | nn.Dropout | nn.Identity):
                    place = f"{component}/{name}".strip("/")
                    hooks.enter_context(module.register_forward_hook(functools.partial(hook, place)))
        yield


@contextlib.contextmanager
def traced(model: Any, mask: Tensor | None, *, is_cached_step: bool) -> Iterator[dict[str, Sketch]]:
    """What each module gives, in the order of finishing. Of a generation, in the first step that reads the cache."""
    found: dict[str, Sketch] = {}
    calls: Counter[str] = Counter()

    def hook(name: str, module: nn.Module, args: Any, result: Any) -> None:
        calls[name] += 1
        if name and calls[name] == 1 + is_cached_step:
            with torch._C.DisableTorchFunction():
                for _, tensor in itertools.islice(_arrays(result, ""), 1):
                    values = _without_padding(tensor, mask).reshape(-1)
                    sample = values[:: len(values) // _MODULE_VALUES | 1]
                    found[name] = output_sketch(sample, MODULE_SUMS)._replace(shape=(len(values),))

    with _hooked(model, hook, lambda module: bool(module._modules) or not is_cached_step):
        yield found


def nudged(model: Any) -> contextlib.AbstractContextManager[None]:
    """Every layer rounds a little differently, as it would on another CPU."""

    def hook(name: str, module: nn.Module, args: Any, result: Any) -> Any:
        if type(result) is Tensor and result.dtype == torch.float32 and result.layout == torch.strided:
            return result * (1 + _NUDGE * noise(result.shape[-1:]).to(result.device))
        return None

    return _hooked(model, hook, lambda module: not module._modules and bool(module._parameters))
