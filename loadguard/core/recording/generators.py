"""Drawing random numbers without the global generator, which belongs to the program and its other threads."""

from __future__ import annotations

import contextlib
import threading
import zlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from loadguard.core.recording.torch_calls import is_random, tensors_in
from loadguard.core.tensors import unobserved

_FROM_SMALLER_OPERATORS = torch._C.DispatchKey.CompositeExplicitAutograd


class _Thread(threading.local):
    own: tuple[int, Any] | None = None  # the seed that the global state gave, and the generator made from it
    before_seeding: list[Tensor] | None = None


_thread = _Thread()


class DrawFrom(TorchDispatchMode):
    """Hands a CPU generator to every operator that draws on the CPU, however deep in another function it is called."""

    def __init__(self, generator: Any) -> None:
        super().__init__()
        self.generator = generator

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # or torch would import the compiler

    def __torch_dispatch__(self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if torch.Tag.nondeterministic_seeded not in func.tags or kwargs.get("generator") is not None:
            return func(*args, **kwargs)
        if any(argument.name == "generator" and argument.kwarg_only for argument in func._schema.arguments):
            is_on_cpu = all(tensor.is_cpu for tensor in tensors_in(args)) and str(kwargs.get("device", "cpu")) == "cpu"
            return func(*args, **({**kwargs, "generator": self.generator} if is_on_cpu else kwargs))
        if not func.has_kernel_for_dispatch_key(_FROM_SMALLER_OPERATORS) or func.__name__.startswith("randperm"):
            packet = func.overloadpacket
            takes_one = "generator" in packet.overloads() and str(kwargs.get("device", "cpu")) == "cpu"
            return packet.generator(*args, generator=self.generator, **kwargs) if takes_one else func(*args, **kwargs)
        with self:
            return func._op_dk(_FROM_SMALLER_OPERATORS, *args, **kwargs)


def state_digest(generator: Any) -> int:
    return zlib.crc32(bytes(generator.get_state().tolist()))


def own_generator() -> Any:
    """For values that are random by design. It follows the global seed, so a seeded program repeats itself."""
    seed = state_digest(torch.default_generator)
    if _thread.own is None or _thread.own[0] != seed:
        _thread.own = seed, torch.Generator().manual_seed(seed)
    return _thread.own[1]


def before_seeding() -> None:
    """This thread is about to seed the global generator."""
    _thread.own = None
    if _thread.before_seeding == []:
        _thread.before_seeding.append(torch.get_rng_state())


class _OwnDraws(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if not is_random(func) or _has_meta(args, kwargs):
            return func(*args, **kwargs)
        with DrawFrom(own_generator()):
            return func(*args, **kwargs)


def _has_meta(args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    first = args[0] if args else kwargs.get("tensor")
    with unobserved():
        return getattr(first, "is_meta", False) or any(tensor.is_meta for tensor in tensors_in((args, kwargs)))


@contextlib.contextmanager
def global_generator_untouched() -> Iterator[None]:
    """For model code that only loadguard runs. Restoring the state afterwards would rewind other threads' numbers."""
    outer, _thread.before_seeding = _thread.before_seeding, []
    try:
        with _OwnDraws():
            yield
    finally:
        states, _thread.before_seeding = _thread.before_seeding, outer
        for state in states or ():  # the code has seeded it
            torch.set_rng_state(state)
