"""Logging the torch calls that make or change a meta tensor, and answering those that need its value."""

from __future__ import annotations

import contextlib
import inspect
import sys
from collections.abc import Callable, Iterator
from types import FunctionType
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode, _get_current_function_mode_stack, _pop_mode, _push_mode

from loadguard.core import streams
from loadguard.core.calls import map_leaves, name_of, sets_data, tensors_in, written
from loadguard.core.capture import Call
from loadguard.core.holes import mark_intended
from loadguard.core.log import accept_version, entry_of, forget, log, log_fill, new_id, ref_of, stand_in
from loadguard.core.reads import answer, is_shared, real_if_shared
from loadguard.core.stack import constructors_running
from loadguard.core.tensors import is_meta_context, storage_of, unobserved

# Runs a call the way a torch function mode does: (mode, func, types, args, kwargs).
Run = Callable[[Any, Any, Any, tuple[Any, ...], dict[str, Any]], Any]

_UNIFORM_FACTORIES = {torch.empty: None, torch.zeros: 0, torch.ones: 1}
_FILLS = frozenset({"uniform_", "normal_", "constant_", "kaiming_uniform_", "fill_", "zero_"})
_INSPECTIONS = frozenset(
    {"__get__", "__len__", "dim", "size", "stride", "numel", "is_floating_point", "is_complex", "is_contiguous"}
    | {"untyped_storage", "storage_offset", "element_size", "requires_grad_", "detach", "_set_grad_enabled"}
    | {"is_inference", "is_conj", "__deepcopy__", "__hash__", "_parse_to", "device"}
)
# These modules make empty tensors that stand for values: meta kernels, which is all that old torch shows a mode of
# `tensor[indices]`, and the rebuilding of a pickled or `copy.copy`-ed meta tensor.
_MAKES_PLACEHOLDERS = frozenset(
    {"torch._meta_registrations", "torch._refs", "torch._prims", "torch._decomp.decompositions", "torch._utils"}
)
_handlers: dict[Any, Callable[..., Any]] = {}


def observe(run: Run, mode: Any, func: Any, types: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Run one torch call, and log it if it concerns a meta tensor."""
    handler = _handlers.get(func) or _handlers.setdefault(func, _handler_for(func))
    if handler is _inspection or sys._getframe(2).f_globals.get("__name__") in _MAKES_PLACEHOLDERS:
        return run(mode, func, types, args, kwargs)
    # A literal device="meta", unlike a device that was passed in or taken from another tensor.
    asks_for_meta = type(kwargs.get("device")) is str and "meta" in sys._getframe(2).f_code.co_consts
    result = handler(run, mode, func, types, args, kwargs)
    if asks_for_meta and isinstance(result, Tensor):
        mark_intended(result)
    return result


def _call(mode: Any, func: Any, types: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return func(*args, **kwargs)


class Recorder(TorchFunctionMode):
    """Records where no meta device context does."""

    def __torch_function__(self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        if _handlers.get(func) is _inspection and not kwargs:
            return func(*args)
        return observe(_call, self, func, types, args, kwargs or {})


def _records(mode: object) -> bool:
    return isinstance(mode, Recorder) or is_meta_context(mode)


def is_recording() -> bool:
    return any(map(_records, _get_current_function_mode_stack()))


@contextlib.contextmanager
def off_meta() -> Iterator[None]:
    """Step out of this thread's meta contexts and recorders."""
    modes = [_pop_mode() for _ in _get_current_function_mode_stack()][::-1]
    kept = [mode for mode in modes if not _records(mode)]
    for mode in kept:
        _push_mode(mode)
    try:
        yield
    finally:
        for _ in kept:
            _pop_mode()
        for mode in modes:
            _push_mode(mode)


def _handler_for(func: Any) -> Callable[..., Any]:
    name, attribute = name_of(func), getattr(getattr(func, "__self__", None), "__name__", "")
    if func in _UNIFORM_FACTORIES:
        return _uniform
    if (name, attribute) == ("__get__", "is_meta"):
        return _is_meta
    if sets_data(func):
        return _set_data
    if name in _FILLS:
        return _fill
    return _inspection if name in _INSPECTIONS or name == "__set__" else _general


def _inspection() -> None:
    """Marks the calls that neither make nor change values."""


def _uniform(run: Run, mode: Any, func: Any, types: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """The factories that most weights come from."""
    if "out" in kwargs or "layout" in kwargs:
        return _general(run, mode, func, types, args, kwargs)
    try:
        tensor = run(mode, func, types, args, kwargs)
    except RuntimeError:
        if not tensors_in((args, kwargs)):
            raise
        tensor = run(mode, func, types, *map_leaves(_size, (args, kwargs)))
    if tensor.is_meta and (storage := storage_of(tensor)) is not None:
        if func is torch.empty:
            log(storage, new_id(), None)
        else:
            log_fill(storage, tensor, Tensor.fill_, (tensor, _UNIFORM_FACTORIES[func]), {})
    return tensor


def _size(leaf: Any) -> Any:
    """A size that the constructor has computed with tensors."""
    is_known = isinstance(leaf, Tensor) and leaf.is_meta and ref_of(leaf) is not None
    return answer(Tensor.item, (leaf,), {}) if is_known else leaf


def _fill(run: Run, mode: Any, func: Any, types: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Log a fill and skip its meta kernel, which is most of the time that a meta build takes."""
    tensor = args[0] if args else kwargs.get("tensor")
    if isinstance(tensor, Tensor) and tensor.is_meta and _log_fill(func, tensor, args, kwargs):
        return tensor
    return _general(run, mode, func, types, args, kwargs)


def _log_fill(func: Any, tensor: Tensor, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    """Log a call that overwrites all of a storage. False if it is another kind of call."""
    storage = storage_of(tensor)
    if storage is None or is_shared(storage):
        return False
    if not tensor.is_contiguous() or tensor.is_conj() or not 0 < tensor.nbytes == storage.nbytes():
        return False
    for value in (*args, *kwargs.values()):
        if value is not tensor and isinstance(value, Tensor):
            return False
    log_fill(storage, tensor, func, args, kwargs)
    if streams.may_be_seeded(kwargs) and (entry := entry_of(storage)) and entry[1]:
        streams.follow(entry[1])
    return True


def _is_meta(run: Run, mode: Any, func: Any, types: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Some of torch.nn.init return at once on a meta tensor. This question is the only trace they leave."""
    is_meta = run(mode, func, types, args, kwargs)
    caller = sys._getframe(3)
    if is_meta and caller.f_globals is vars(nn.init):
        # The module's names may be swapped for a library's stand-ins just now.
        initialiser = FunctionType(caller.f_code, caller.f_globals)
        given = tuple(caller.f_locals[name] for name in inspect.getargs(caller.f_code).args)
        named = dict(zip(caller.f_code.co_varnames, given, strict=False))
        if not _log_fill(initialiser, args[0], (), named):
            Call(initialiser, (), named, [args[0]], [args[0]]).log(None)
    return is_meta


def _set_data(run: Run, mode: Any, func: Any, types: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    tensor, data = args
    if isinstance(data, Tensor) and tensor.is_meta and not data.is_meta:
        data = _to_meta(data)
    elif isinstance(data, Tensor) and data.is_meta and not tensor.is_meta and ref_of(data) is not None:
        data = answer(Tensor.to, (data, tensor.device), {})
    run(mode, func, types, (tensor, data), kwargs)
    accept_version(tensor, storage_of(tensor))


def _general(run: Run, mode: Any, func: Any, types: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    operands = tensors_in((args, kwargs))
    targets = written(func, args, kwargs)
    on_meta = [tensor for tensor in operands if tensor.is_meta]
    if any(is_shared(storage_of(tensor)) for tensor in on_meta):
        return _on_shared(run, mode, func, types, args, kwargs)
    if not on_meta:
        if "out" in kwargs and targets:
            return func(*args, **kwargs)  # the context would ask a factory for a meta tensor
        result = run(mode, func, types, args, kwargs)
        if isinstance(result, Tensor) and result.is_meta:
            if result.layout != torch.strided:
                return answer(func, args, kwargs)  # a sparse tensor has no storage to keep a log on
            Call(func, args, kwargs, operands, []).log(result)
        return result
    if any(storage_of(tensor) is None for tensor in operands):
        for tensor in targets:
            if (storage := storage_of(tensor)) is not None:
                forget(storage)
        return run(mode, func, types, args, kwargs)
    is_recorded = all(ref_of(tensor) is not None for tensor in on_meta)
    if is_recorded and any(not tensor.is_meta for tensor in targets):
        return answer(func, args, kwargs)  # a meta kernel would leave the real tensor as it was, and say nothing
    call = Call(func, args, kwargs, operands, targets)
    is_mixed = len(on_meta) < len(operands) and (is_recorded or constructors_running() > 0)
    try:
        result = run(mode, func, types, args, kwargs)
    except (RuntimeError, TypeError) as error:
        if is_mixed and all(tensor.is_meta for tensor in targets):
            with contextlib.suppress(RuntimeError, TypeError):
                return call.log(run(mode, func, types, *map_leaves(_blank_meta, (args, kwargs))))
        if not is_recorded:
            raise
        result = answer(func, args, kwargs, error)
        if not targets:
            return result
        result = None if result is None else targets[0]
    if is_recorded and isinstance(result, Tensor) and result.layout != torch.strided:
        return answer(func, args, kwargs)
    if is_mixed and isinstance(result, Tensor) and not result.is_meta and not _aliases(result, operands):
        # Several CPU kernels accept a meta operand and return garbage.
        with contextlib.suppress(RuntimeError, TypeError):
            result = run(mode, func, types, *map_leaves(_blank_meta, (args, kwargs)))
    return call.log(result)


def _on_shared(run: Run, mode: Any, func: Any, types: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Run the call on the real memory. A view of it, or the tensor that was written to, is returned as a meta one."""
    real_args, real_kwargs = map_leaves(real_if_shared, (args, kwargs))
    result = _general(run, mode, func, types, real_args, real_kwargs)
    targets = zip(written(func, args, kwargs), written(func, real_args, real_kwargs), strict=False)
    if (target := next((old for old, new in targets if new is result), None)) is not None:
        return target
    if any(_aliases(tensor, tensors_in(real_args)) for tensor in tensors_in(result)):
        with contextlib.suppress(RuntimeError, TypeError):
            return run(mode, func, types, args, kwargs)
    return result


def _aliases(result: Tensor, operands: list[Tensor]) -> bool:
    return any(storage_of(result) is storage_of(operand) for operand in operands)


def _blank_meta(leaf: Any) -> Any:
    return torch.empty_like(leaf, device="meta") if isinstance(leaf, Tensor) and not leaf.is_meta else leaf


def _to_meta(real: Tensor) -> Tensor:
    with unobserved():
        return stand_in(real.detach().clone())
