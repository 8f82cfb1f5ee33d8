"""What this thread is running, told from code objects. Reading a frame's locals would keep its deleted ones alive."""

from __future__ import annotations

import functools
import gc
import inspect
from collections.abc import Iterator
from types import CodeType, FrameType, FunctionType
from typing import Any

from torch import nn

_MAX_ENCLOSED = 64

_constructors: set[CodeType] = set()


def frames() -> Iterator[FrameType]:
    """This thread's frames, innermost first."""
    frame = inspect.currentframe()
    while frame is not None and (frame := frame.f_back) is not None:
        yield frame


def module_classes() -> set[type]:
    classes: set[type] = {nn.Module}
    pending = list(classes)
    while pending:
        subclasses: set[type] = set(type.__subclasses__(pending.pop())) - classes
        classes |= subclasses
        pending += subclasses
    return classes


@functools.lru_cache(4096)
def _is_constructor(code: CodeType) -> bool:
    if code not in _constructors:
        for cls in module_classes():
            functions = [vars(cls).get("__init__")]
            for function in functions:
                if type(function) is FunctionType and len(functions) < _MAX_ENCLOSED:
                    _constructors.add(function.__code__)
                    # A decorator holds the constructor in its closure, whether or not it says so.
                    functions += (vars(function).get("__wrapped__"), *gc.get_referents(*function.__closure__ or ()))
    return code in _constructors


def constructors_running() -> int:
    """How many constructors of modules are on the stack."""
    return sum(frame.f_code.co_name == "__init__" and _is_constructor(frame.f_code) for frame in frames())


def is_forward_pass() -> bool:
    """Whether a `forward` is running, other than one that a constructor called."""
    return any(frame.f_code.co_name == "forward" for frame in frames()) and not constructors_running()


def running_calls() -> list[tuple[nn.Module, Any]]:
    """(module, its arguments) for each `module(...)`, innermost first. torch's frames hold nothing else."""
    own = vars(nn.modules.module)
    calls = [frame.f_locals for frame in frames() if frame.f_code.co_name == "_call_impl" and frame.f_globals is own]
    return [(call["self"], (call["args"], call["kwargs"])) for call in calls]
