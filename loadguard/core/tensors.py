"""Small facts about tensors and the thread's torch state, shared by the other mechanisms."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any, TypeVar, cast

import torch
from torch import Tensor, nn
from torch._ops import _len_torch_dispatch_stack_pre_dispatch
from torch.overrides import _get_current_function_mode_stack
from torch.utils._device import DeviceContext
from torch.utils._python_dispatch import _disable_current_modes

CPU = torch.device("cpu")
META = torch.device("meta")
SMALL_BYTES = 4 << 20  # what may be kept or drawn on the chance that it is needed

_ORDINARY_TYPES = (Tensor, nn.Parameter)
INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_ADDRESSABLE = ("cpu", "cuda", "mps", "xpu")
_Function = TypeVar("_Function", bound=Callable[..., Any])

# A context in which no device context, recorder or tensor subclass sees our own torch calls.
unobserved = torch._C.DisableTorchFunction


def storage_of(tensor: Tensor) -> Any:
    """The storage of an ordinary dense tensor, else None. torch keeps one Python object for as long as it lives."""
    kind = type(tensor)
    if kind not in _ORDINARY_TYPES and (
        kind.__torch_dispatch__ is not Tensor.__torch_dispatch__ or nn.parameter.is_lazy(tensor)
    ):
        return None
    try:
        return tensor.untyped_storage()
    except RuntimeError:  # sparse, batched and other tensors with no storage of their own
        return None


def storages_of(tensor: Tensor) -> list[tuple[Tensor, Any]]:
    """The ordinary tensors that hold the data, with their storages: the shard of a DTensor, say."""
    storage = storage_of(tensor)
    if storage is not None:
        return [(tensor, storage)]
    if not hasattr(tensor, "__tensor_flatten__"):
        return []
    parts = (getattr(tensor, name) for name in tensor.__tensor_flatten__()[0])
    return [pair for part in parts if isinstance(part, Tensor) for pair in storages_of(part)]


def memory_of(tensor: Tensor) -> tuple[Any, ...]:
    """Equal for two live tensors that are one in all but name. Empty if that cannot be told."""
    return tuple((id(storage), *layout_of(part)) for part, storage in storages_of(tensor))


def layout_of(tensor: Tensor) -> tuple[Any, ...]:
    return tensor.dtype, tensor.storage_offset(), tensor.shape, tensor.stride()


def like(template: Tensor, data: Tensor) -> Tensor:
    """`data` in the role of `template`: a parameter if that is one, with its attributes."""
    wants_grad = template.requires_grad and (data.is_floating_point() or data.is_complex())
    if type(template) is nn.Parameter and type(data) is Tensor:
        result = Tensor._make_subclass(nn.Parameter, data, wants_grad)
    elif isinstance(template, nn.Parameter):
        kind = type(template) if issubclass(type(template), nn.Parameter) else None
        ordinary = kind is not None and type(data) in _ORDINARY_TYPES
        result = Tensor._make_subclass(kind, data, wants_grad) if ordinary else nn.Parameter(data, wants_grad)
    else:
        result = data.requires_grad_() if wants_grad and template.is_leaf else data
    if vars(template) and type(result) is type(template) and storage_of(result) is not None:
        vars(result).update(vars(template))
    return result


def is_on_meta(tensor: Tensor) -> bool:
    """A quantized weight may say meta, and yet be made of real tensors."""
    if not tensor.is_meta or type(tensor) in _ORDINARY_TYPES:
        return bool(tensor.is_meta)
    parts = storages_of(tensor)
    return not parts or any(part.is_meta for part, _ in parts)


def is_addressable(device: torch.device) -> bool:
    """Whether its tensors are views of a storage. Those of XLA and other lazy devices are not."""
    return device.type in _ADDRESSABLE


def is_dense(tensor: Tensor) -> bool:
    """Whether its elements fill one stretch of memory, in any order, with no gap or overlap."""
    return bool(tensor.is_contiguous() or tensor.permute(_by_stride(tensor)).is_contiguous())


def _by_stride(tensor: Tensor) -> list[int]:
    return sorted(range(tensor.dim()), key=tensor.stride, reverse=True)


def same_values(a: Tensor, b: Tensor) -> bool:
    """Whether two tensors are interchangeable. Reads them only if they do not share their data."""
    if type(a) is type(b) and hasattr(a, "placements"):  # comparing whole DTensors would be a collective call
        split_alike = (a.device_mesh, a.placements, a.shape) == (b.device_mesh, b.placements, b.shape)
        return split_alike and same_values(a.to_local(), b.to_local())
    storage, other = storage_of(a), storage_of(b)
    if storage is None or other is None or (a.dtype, a.shape, a.device) != (b.dtype, b.shape, b.device):
        return False
    if (a.data_ptr(), a.stride()) == (b.data_ptr(), b.stride()):
        return True
    if a.is_floating_point():  # NaN is not equal to itself
        a, b = (tensor.detach().resolve_neg().view(INTEGERS[tensor.element_size()]) for tensor in (a, b))
    return torch.equal(a, b)


def values_differ(a: Tensor, b: Tensor) -> bool:
    """Whether two saved values are certain to differ. One of them may have been kept in a wider dtype."""
    if type(a) is type(b) and hasattr(a, "placements"):
        return a.placements == b.placements and values_differ(a.to_local(), b.to_local())
    if storage_of(a) is None or storage_of(b) is None or a.is_meta or b.is_meta or a.shape != b.shape:
        return False
    narrow, wide = sorted((a, b), key=Tensor.element_size)
    return not same_values(narrow, wide.to(narrow))


def names_meta(value: object) -> bool:
    return type(value) in (torch.device, str) and str(value).partition(":")[0] == "meta"


def is_meta_context(mode: object) -> bool:
    return isinstance(mode, DeviceContext) and mode.device.type == "meta"


def under_meta() -> bool:
    """Whether this thread's new tensors go to the meta device."""
    contexts = [mode for mode in _get_current_function_mode_stack() if isinstance(mode, DeviceContext)]
    return bool(contexts) and is_meta_context(contexts[-1])


@contextlib.contextmanager
def plain_torch() -> Iterator[None]:
    """Compute as a fresh thread would: no modes, tracer, autocast or autograd."""
    has_modes = torch._C._len_torch_dispatch_stack() or _len_torch_dispatch_stack_pre_dispatch()
    tracer = torch._C._get_tracing_state()
    torch._C._set_tracing_state(None)
    try:
        with (
            unobserved(),
            _disable_current_modes() if has_modes else contextlib.nullcontext(),  # its imports take a millisecond
            torch._C._DisableAutocast(),
            torch.inference_mode(False),  # a buffer made in inference mode could never take part in training
            torch.no_grad(),
        ):
            yield
    finally:
        torch._C._set_tracing_state(tracer)


def runs_eagerly(function: _Function) -> _Function:
    """Keep torch.compile from compiling a function of ours, or what it calls, as a frame of its own.

    `torch.compiler.disable` would import the whole compiler, and break the graph of a caller.
    """
    frames = torch._C._dynamo.eval_frame
    if hasattr(frames, "set_code_exec_strategy"):
        skip = frames._FrameAction.SKIP
        frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))
        return function

    # Older torch skips one frame only, and compiles those that it calls.
    def with_compiler_off(*args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():
            return function(*args, **kwargs)
        callback = frames.set_eval_frame(None)
        try:
            return function(*args, **kwargs)
        finally:
            frames.set_eval_frame(callback)

    frames.skip_code(with_compiler_off.__code__)
    return cast(_Function, functools.wraps(function)(with_compiler_off))
