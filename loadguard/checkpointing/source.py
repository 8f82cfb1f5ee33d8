"""What a module class does about checkpointing, read from its code: nothing else tells a live flag from a dead one."""

from __future__ import annotations

import ast
import contextlib
import dis
import inspect
import textwrap
from collections.abc import Iterator
from types import CodeType, FunctionType
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

from torch import nn
from torch.utils.checkpoint import checkpoint

FLAG = "gradient_checkpointing"
FUNCTION = "_gradient_checkpointing_func"


class Usage(NamedTuple):
    reads_flag: bool
    calls_function: bool  # the one in the FUNCTION attribute
    checkpoints: bool  # through that function or any other


_usages: WeakKeyDictionary[type, Usage] = WeakKeyDictionary()


def usage(module: nn.Module) -> Usage:
    cls = type(module)
    if cls not in _usages:
        names = {name for function in _forward_functions(cls) for name in names_in(function)}
        direct = any(_is_checkpoint_name(name) for name in names) or any(
            _is_torch_checkpoint(function.__globals__.get(name))
            for function in _forward_functions(cls)
            for name in names_in(function)
        )
        _usages[cls] = Usage(FLAG in names, FUNCTION in names, FUNCTION in names or direct)
    return _usages[cls]


def obeys_flag(module: nn.Module) -> bool:
    """Whether the module's own code checkpoints when its flag is on."""
    used = usage(module)
    return used.reads_flag and used.checkpoints


def is_whole_layer(module: nn.Module) -> bool:
    """Whether the module checkpoints its whole call, rather than the calls to its layers."""
    return any(base.__name__ == "GradientCheckpointingLayer" for base in type(module).__mro__)


def library_of(cls: type) -> str:
    """transformers or diffusers if the class is defined there, else empty."""
    package = cls.__module__.partition(".")[0]
    return package if package in ("transformers", "diffusers") else ""


def constructor_sets(module: nn.Module, name: str) -> bool:
    return any(name in names_in(function) for function in _definitions(type(module), "__init__"))


def names_in(function: Any) -> set[str]:
    """The attributes and globals that a function mentions, including ours as strings for `getattr`."""
    code = getattr(function, "__code__", None)
    codes = list(_nested(code)) if isinstance(code, CodeType) else []
    quoted = {c for code in codes for c in code.co_consts if isinstance(c, str) and c in (FLAG, FUNCTION)}
    return quoted.union(*(code.co_names for code in codes))


def forward_parameters(module: nn.Module) -> list[str]:
    """The names that `forward` takes by position or keyword."""
    code = _forward_code(module)
    return list(code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]) if code else []


def attributes_in_order(module: nn.Module) -> list[str]:
    """Each attribute that `forward` reads, in the order of its text and with repeats."""
    code = _forward_code(module)
    return [op.argval for op in dis.get_instructions(code) if op.opname in ("LOAD_ATTR", "LOAD_METHOD")] if code else []


def is_hardwired_reentrant(module: nn.Module) -> bool:
    """Whether the module calls torch's `checkpoint` itself, and each such call is certain to be reentrant."""
    calls = [call for function in _forward_functions(type(module)) for call in _checkpoint_calls(function)]
    return bool(calls) and all(_is_reentrant_call(call) for call in calls)


def _forward_code(module: nn.Module) -> CodeType | None:
    return getattr(inspect.unwrap(type(module).forward), "__code__", None)


def _nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _nested(constant)


def _is_checkpoint_name(name: str) -> bool:
    # checkpoint, checkpoint_sequential, maybe_checkpoint; but neither the flag nor its switches
    return "checkpoint" in name.lower() and "checkpointing" not in name.lower()


def _is_torch_checkpoint(value: object) -> bool:
    return type(value) is FunctionType and value.__module__ == checkpoint.__module__


def _definitions(cls: type, name: str) -> Iterator[FunctionType]:
    """Every definition of a method short of torch's own, and what each one decorates."""
    for base in cls.__mro__:
        member = None if base is nn.Module else vars(base).get(name)
        if isinstance(member, (staticmethod, property)):
            member = member.fget if isinstance(member, property) else member.__func__
        yield from _with_decorated(member, set())


def _with_decorated(member: object, seen: set[int]) -> Iterator[FunctionType]:
    if not isinstance(member, FunctionType) or id(member) in seen:
        return
    seen.add(id(member))
    yield member
    yield from _with_decorated(getattr(member, "__wrapped__", None), seen)
    for cell in member.__closure__ or ():  # a decorator need not use functools.wraps
        with contextlib.suppress(ValueError):  # an empty cell
            yield from _with_decorated(cell.cell_contents, seen)


def _forward_functions(cls: type) -> set[FunctionType]:
    """The code that a call can run: `forward`, other readers of the flag, and the methods and helpers they name."""
    readers = {
        name
        for base in cls.__mro__
        for name, member in vars(base).items()
        if FLAG in getattr(getattr(member, "__code__", None), "co_names", ()) and name != "__init__"
    }
    # The switches mention the flag and `checkpoint` too, without ever running a layer.
    waiting = {"forward", "__call__", *(name for name in readers if "checkpointing" not in name)}
    seen: set[str] = set()
    methods: set[FunctionType] = set()
    while waiting:
        name = waiting.pop()
        seen.add(name)
        for method in _definitions(cls, name):
            methods.add(method)
            waiting |= names_in(method) - seen
    helpers = (method.__globals__.get(name) for method in methods for name in names_in(method))
    return methods | {helper for helper in helpers if type(helper) is FunctionType and not _is_torch_checkpoint(helper)}


def _checkpoint_calls(function: FunctionType) -> Iterator[ast.Call]:
    if not any(name == "checkpoint" or function.__globals__.get(name) is checkpoint for name in names_in(function)):
        return
    with contextlib.suppress(OSError, SyntaxError):  # no usable source, so nothing is certain
        for node in ast.walk(ast.parse(textwrap.dedent(inspect.getsource(function.__code__)))):
            if isinstance(node, ast.Call) and _resolve(node.func, function.__globals__) is checkpoint:
                yield node


def _resolve(node: ast.expr, namespace: dict[str, Any]) -> Any:
    if isinstance(node, ast.Attribute):
        owner = _resolve(node.value, namespace)
        return vars(owner).get(node.attr) if inspect.ismodule(owner) else None
    return namespace.get(node.id) if isinstance(node, ast.Name) else None


def _is_reentrant_call(call: ast.Call) -> bool:
    keywords = {keyword.arg: keyword.value for keyword in call.keywords}
    if (given := keywords.get("use_reentrant")) is None:
        return None not in keywords  # None stands for **kwargs
    return isinstance(given, ast.Constant) and given.value is not False
