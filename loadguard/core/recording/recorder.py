"""Recording the torch calls that make or change a meta tensor, and answering those that need its value."""

from __future__ import annotations

import contextlib
import inspect
import sys
from collections.abc import Callable, Iterator
from types import FrameType, FunctionType, SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode, _get_current_function_mode_stack, _pop_mode, _push_mode

from loadguard import gates
from loadguard.core.call_stack import constructors_running
from loadguard.core.notes import note_of, note_on, writable_note
from loadguard.core.recording import meta_aware, seeds
from loadguard.core.recording.capture import Call
from loadguard.core.recording.generators import DrawFrom
from loadguard.core.recording.recipe import forget, last_step, new_id, record_fill, recorded, stand_in, version_of
from loadguard.core.recording.replay import state_after
from loadguard.core.recording.torch_calls import COPIES, is_random, map_leaves, name_of, sets_data, tensors_in, written
from loadguard.core.recording.value_reads import answer, is_worth_answering, real_if_shared
from loadguard.core.tensors import is_meta_context, names_meta, plain_torch, storage_of, unobserved

Args = tuple[Any, ...]
Kwargs = dict[str, Any]

_UNIFORM_FACTORIES = {torch.empty: None, torch.zeros: 0, torch.ones: 1}
FILLS = frozenset({"uniform_", "normal_", "constant_", "kaiming_uniform_", "fill_", "zero_"})
_STORAGE_WRITES = frozenset({"fill_", "copy_", "byteswap"})
INSPECTIONS = frozenset(
    {"__get__", "__len__", "dim", "size", "stride", "numel", "is_floating_point", "is_complex", "is_contiguous"}
    | {"storage_offset", "element_size", "requires_grad_", "detach", "_set_grad_enabled"}
    | {"is_inference", "is_conj", "__deepcopy__", "__hash__", "_parse_to", "device", "__set__"}
)
# These modules make empty tensors that stand for values: meta kernels, which is all that old torch shows a mode of
# `tensor[indices]`, and the rebuilding of a pickled or `copy.copy`-ed meta tensor.
_MAKES_PLACEHOLDERS = frozenset(
    {"torch._meta_registrations", "torch._refs", "torch._prims", "torch._decomp.decompositions", "torch._utils"}
)
_PLAIN_VALUES = frozenset({int, float, str, type(None)})  # which `isinstance` is slow to tell from a tensor
_MAX_REDRAWN_BYTES = 64 << 20  # to put a real draw in its place, those on meta before it have to be drawn
_SKIPS_FILL_KERNELS = gates.takes_shortcuts("torch")
_handlers: dict[Any, Callable[..., Any] | None] = {}
_is_compiling = torch.compiler.is_compiling


def observe(mode: Any, func: Any, types: Any, args: Args = (), kwargs: Kwargs | None = None) -> Any:
    """The `__torch_function__` of a recorder or a meta context: run one call, and record it if it concerns meta."""
    handler = _handlers.get(func, _handler_for)
    if handler is None:
        return func(*args, **kwargs) if kwargs else func(*args)
    kwargs = kwargs or {}
    if _is_compiling() or not mode.switch.on:
        return mode.run(func, types, args, kwargs)
    if handler is _handler_for and (handler := _handlers.setdefault(func, _handler_for(func))) is None:
        return func(*args, **kwargs)
    caller = sys._getframe(1)
    if caller.f_code.co_name == "__torch_function__":
        caller = _past_modes(caller)
    if caller.f_globals.get("__name__") in _MAKES_PLACEHOLDERS:
        return mode.run(func, types, args, kwargs)
    if kwargs.get("device") is None or not (names_meta(kwargs["device"]) and meta_aware.asks_for_meta(caller)):
        return handler(mode.run, func, args, kwargs)
    if isinstance(result := handler(mode.run, func, args, kwargs), Tensor):
        writable_note(storage_of(result)).is_intended = True
    return result


def _caller() -> FrameType:
    """For a handler: the frame that made the torch call."""
    return _past_modes(sys._getframe(3))


def _past_modes(frame: FrameType) -> FrameType:
    """Another mode may have had the call first, and passed it on."""
    while frame.f_code.co_name == "__torch_function__" and frame.f_back is not None:
        frame = frame.f_back
    return frame


class Recorder(TorchFunctionMode):
    """Records where no meta device context does."""

    __torch_function__ = observe
    switch = SimpleNamespace(on=True)

    @staticmethod
    def run(func: Any, types: Any, args: Args, kwargs: Kwargs) -> Any:
        return func(*args, **kwargs)


class CastRecorder(TorchFunctionMode):
    """Records the casts of a model's meta buffers. It answers nothing, so a move off meta fails as without us."""

    def __torch_function__(self, func: Any, types: Any, args: Args = (), kwargs: Kwargs | None = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if name_of(func) in COPIES and type(args[0]) is type(result) is Tensor and args[0].is_meta:
            Call(func, args, kwargs or {}, tensors_in(args), []).record(result)
        return result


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


def _handler_for(func: Any) -> Callable[..., Any] | None:
    """None for the calls that neither make nor change values."""
    name, attribute = name_of(func), getattr(getattr(func, "__self__", None), "__name__", "")
    if func in _UNIFORM_FACTORIES:
        return _uniform
    if (name, attribute) == ("__get__", "is_meta"):
        return _is_meta
    if (name, attribute) == ("__get__", "device"):
        return _device
    if sets_data(func):
        return _set_data
    if name in ("untyped_storage", "storage"):
        return _storage
    if name in FILLS:
        return _fill
    return None if name in INSPECTIONS else _general


def _uniform(run: Any, func: Any, args: Args, kwargs: Kwargs) -> Any:
    """The factories that most weights come from."""
    if "out" in kwargs or "layout" in kwargs:
        return _general(run, func, args, kwargs)
    try:
        tensor = run(func, (), args, kwargs)
    except RuntimeError:
        if not tensors_in((args, kwargs)):
            raise
        tensor = run(func, (), *map_leaves(_size, (args, kwargs)))
    if type(tensor) is Tensor and tensor.is_meta:
        storage = tensor.untyped_storage()
        if func is torch.empty:
            note = writable_note(storage)
            note.token = new_id()
        else:
            note = record_fill(storage, tensor, Tensor.fill_, (tensor, _UNIFORM_FACTORIES[func]), {})
        if func is not torch.ones and meta_aware.branches_on_meta(_caller().f_code):
            note.doubt = meta_aware.SKIPPED_BRANCH
    return tensor


def _size(leaf: Any) -> Any:
    """A size that the constructor has computed with tensors."""
    is_known = isinstance(leaf, Tensor) and leaf.is_meta and recorded(leaf) is not None
    return answer(Tensor.item, (leaf,), {}) if is_known else leaf


def _fill(run: Any, func: Any, args: Args, kwargs: Kwargs) -> Any:
    """Record a fill and skip its meta kernel, which is most of the time that a meta build takes."""
    tensor = args[0] if args else kwargs.get("tensor")
    if not (isinstance(tensor, Tensor) and tensor.is_meta and _record_fill(func, tensor, args, kwargs)):
        return _general(run, func, args, kwargs)
    if not _SKIPS_FILL_KERNELS:
        with unobserved():
            func(*args, **kwargs)
        note_of(tensor).version = version_of(tensor)
    return tensor


def _record_fill(func: Any, tensor: Tensor, args: Args, kwargs: Kwargs) -> bool:
    """Record a call that overwrites all of a storage. False if it is another kind of call."""
    storage = storage_of(tensor)
    if storage is None or note_on(storage).shared is not None:
        return False
    if not tensor.is_contiguous() or tensor.is_conj() or not 0 < tensor.nbytes == storage.nbytes():
        return False
    for value in (*args, *kwargs.values()):
        if type(value) not in _PLAIN_VALUES and value is not tensor and isinstance(value, Tensor):
            return False
    note = record_fill(storage, tensor, func, args, kwargs)
    if seeds.may_be_seeded(kwargs) and (step := last_step(note)):
        seeds.follow(step)
    return True


def _is_meta(run: Any, func: Any, args: Args, kwargs: Kwargs) -> Any:
    """Code that asks may skip what it would do to a real tensor. For torch.nn.init we know what that is."""
    tensor, caller = args[0], _caller()
    if not func(tensor):
        return False
    if caller.f_globals is vars(nn.init):
        # The module's names may be replaced by a library's stand-ins just now.
        initialiser = FunctionType(caller.f_code, caller.f_globals)
        named = {name: caller.f_locals[name] for name in inspect.getargs(caller.f_code).args}
        if not _record_fill(initialiser, tensor, (), named):
            Call(initialiser, (), named, [tensor], [tensor]).record(None)
    else:
        _note_branch(tensor, caller)
    return True


def _device(run: Any, func: Any, args: Args, kwargs: Kwargs) -> Any:
    if isinstance(args[0], nn.Parameter) and "meta" in (caller := _caller()).f_code.co_consts:
        _note_branch(args[0], caller)
    return func(*args)


def _note_branch(tensor: Tensor, caller: FrameType) -> None:
    note = note_of(tensor)
    if note.token is None or str(caller.f_globals.get("__name__")).startswith(("torch.", "loadguard.")):
        return
    if len(note.places) > 1 and meta_aware.only_ties(caller.f_code):
        return  # it asks which side of a tie to keep, and both are this tensor already
    is_blank = meta_aware.is_blank(last_step(note))
    if (is_blank or isinstance(tensor, nn.Parameter)) and constructors_running():
        note.doubt = meta_aware.SKIPPED_BRANCH if is_blank else meta_aware.OTHER_BRANCH


def _storage(run: Any, func: Any, args: Args, kwargs: Kwargs) -> Any:
    """torch shows nobody a write to a storage, so code that might make one ends the recipe."""
    caller = _caller()
    is_foreign = not str(caller.f_globals.get("__name__")).startswith(("torch.", "loadguard."))
    if is_foreign and args[0].is_meta and not _STORAGE_WRITES.isdisjoint(caller.f_code.co_names):
        forget(storage_of(args[0]))
        writable_note(storage_of(args[0])).doubt = "its constructor writes to its storage"
    return run(func, (), args, kwargs)


def _set_data(run: Any, func: Any, args: Args, kwargs: Kwargs) -> Any:
    tensor, data = args
    if isinstance(data, Tensor) and tensor.is_meta and not data.is_meta:
        with unobserved():
            data = stand_in(data.detach().clone())
    elif isinstance(data, Tensor) and data.is_meta and not tensor.is_meta and recorded(data) is not None:
        data = answer(Tensor.to, (data, tensor.device), {})
    places = {key: place for key, place in dict(note_of(tensor).places).items() if place.tensor_id == id(tensor)}
    run(func, (), (tensor, data), kwargs)
    if places and tensor.is_meta:  # they would go with the old storage
        writable_note(storage_of(tensor)).places = {**dict(note_of(tensor).places), **places}
    if (note := note_of(tensor)).token is not None:
        note.version = max(note.version, version_of(tensor))  # the tensor keeps its own count of writes


def _general(run: Any, func: Any, args: Args, kwargs: Kwargs) -> Any:
    operands = tensors_in((args, kwargs))
    targets = written(func, args, kwargs)
    on_meta = [tensor for tensor in operands if tensor.is_meta]
    if any(note_of(tensor).shared is not None for tensor in on_meta):
        return _on_shared(run, func, args, kwargs)
    if not on_meta:
        return _on_real(run, func, args, kwargs, operands, targets)
    if any(storage_of(tensor) is None for tensor in operands):
        for tensor in targets:
            forget(storage_of(tensor))
        return run(func, (), args, kwargs)
    is_recorded = all(recorded(tensor) is not None for tensor in on_meta)
    if is_recorded and any(not tensor.is_meta for tensor in targets):
        return answer(func, args, kwargs)  # a meta kernel would leave the real tensor as it was, and say nothing
    call = Call(func, args, kwargs, operands, targets)
    is_mixed = len(on_meta) < len(operands) and (is_recorded or constructors_running() > 0)
    try:
        result = run(func, (), args, kwargs)
    except (RuntimeError, TypeError) as error:
        if is_mixed and all(tensor.is_meta for tensor in targets):
            with contextlib.suppress(RuntimeError, TypeError):
                return call.record(run(func, (), *map_leaves(_blank_meta, (args, kwargs))))
        if not (is_recorded and is_worth_answering(operands, error)):
            raise
        try:
            result = answer(func, args, kwargs, error)
        except (RuntimeError, TypeError):
            if "meta" in str(error).lower():
                raise
            raise error from None  # the caller's own mistake, in the words that it has without us
        if not targets:
            return result
        result = None if result is None else targets[0]
    if is_recorded and isinstance(result, Tensor) and result.layout != torch.strided:
        return answer(func, args, kwargs)
    if is_mixed and isinstance(result, Tensor) and not result.is_meta and not _aliases(result, operands):
        # Several CPU kernels accept a meta operand and return garbage.
        with contextlib.suppress(RuntimeError, TypeError):
            result = result if call.template is not None else run(func, (), *map_leaves(_blank_meta, (args, kwargs)))
    return call.record(result)


def _on_real(run: Any, func: Any, args: Args, kwargs: Kwargs, operands: list[Tensor], targets: list[Tensor]) -> Any:
    """A call with no meta operand, which may yet be a factory of meta tensors."""
    position = seeds.position_of(kwargs.get("generator")) if seeds.may_be_seeded(kwargs) and is_random(func) else None
    before = [target.detach().clone() for target in targets] if position else []
    # With a real `out`, the context would ask a factory for a meta tensor.
    result = func(*args, **kwargs) if "out" in kwargs and targets else run(func, (), args, kwargs)
    if isinstance(result, Tensor) and result.is_meta:
        if result.layout != torch.strided:
            return answer(func, args, kwargs)  # a sparse tensor has no storage to keep a recipe on
        Call(func, args, kwargs, operands, []).record(result)
    elif position and isinstance(result, Tensor) and result.is_cpu and position.drawn_bytes <= _MAX_REDRAWN_BYTES:
        for target, value in zip(targets, before, strict=True):
            target.data.copy_(value)
        _draw_again(func, args, kwargs, result, position)
    return result


def _draw_again(func: Any, args: Args, kwargs: Kwargs, result: Tensor, position: seeds.Position) -> None:
    """Draws on meta do not advance a seeded generator, so a real one gets other numbers than in an eager build."""
    eager = torch.Generator().set_state(state_after(position.after) if position.after else position.seed)
    with plain_torch(), DrawFrom(eager):
        value = func(*args, **({**kwargs, "generator": None} if "generator" in kwargs else kwargs))
        if storage_of(value) is not storage_of(result):
            result.data.copy_(value)
    seeds.move_to(kwargs.get("generator"), seeds.Position(eager.get_state()))


def _on_shared(run: Any, func: Any, args: Args, kwargs: Kwargs) -> Any:
    """Run the call on the real memory. A view of it, or the tensor that was written to, is returned as a meta one."""
    real_args, real_kwargs = map_leaves(real_if_shared, (args, kwargs))
    result = _general(run, func, real_args, real_kwargs)
    targets = zip(written(func, args, kwargs), written(func, real_args, real_kwargs), strict=False)
    if (target := next((old for old, new in targets if new is result), None)) is not None:
        return target
    if any(_aliases(tensor, tensors_in(real_args)) for tensor in tensors_in(result)):
        with contextlib.suppress(RuntimeError, TypeError):
            return run(func, (), args, kwargs)
    return result


def _aliases(result: Tensor, operands: list[Tensor]) -> bool:
    return any(storage_of(result) is storage_of(operand) for operand in operands)


def _blank_meta(leaf: Any) -> Any:
    return torch.empty_like(leaf, device="meta") if isinstance(leaf, Tensor) and not leaf.is_meta else leaf
