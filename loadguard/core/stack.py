"""What the modules on this thread's call stack are doing. Asked only off the paths that every call takes."""

from __future__ import annotations

import inspect
from collections.abc import Iterator
from types import FrameType

from torch import Tensor, nn

from loadguard.core.calls import tensors_in


def frames() -> Iterator[FrameType]:
    """This thread's frames, innermost first."""
    frame = inspect.currentframe()
    while frame is not None and (frame := frame.f_back) is not None:
        yield frame


def _is_of_module(frame: FrameType) -> bool:
    return frame.f_code.co_varnames[:1] == ("self",) and isinstance(frame.f_locals.get("self"), nn.Module)


def _is_constructor(frame: FrameType) -> bool:
    code = frame.f_code
    if code.co_name != "__init__" or not code.co_argcount:
        return False
    return isinstance(frame.f_locals.get(code.co_varnames[0]), nn.Module)


def constructors_running() -> int:
    return sum(map(_is_constructor, frames()))


def is_forward_pass() -> bool:
    """Whether a `forward` is running, other than one that a constructor called."""
    return any(frame.f_code.co_name == "forward" for frame in frames()) and not constructors_running()


def running_calls() -> tuple[list[nn.Module], list[Tensor]]:
    """The modules whose methods are running, innermost first, and all their inputs."""
    running, inputs = [], []
    for frame in filter(_is_of_module, frames()):
        call = inspect.getargvalues(frame)
        running.append(call.locals["self"])
        inputs += tensors_in([call.locals.get(name or "") for name in (*call.args, call.varargs, call.keywords)])
    return running, inputs
