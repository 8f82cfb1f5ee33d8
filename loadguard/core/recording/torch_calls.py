"""What a torch call does to its arguments, told from torch's naming rules and operator tags."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

_IN_PLACE_OPERATORS = frozenset(
    f"__{name}__"
    for name in (
        *("setitem", "iadd", "isub", "imul", "idiv", "itruediv", "ifloordiv", "imod", "ipow"),
        *("iand", "ior", "ixor", "ilshift", "irshift"),
    )
)
_VALUES_UNTOUCHED = frozenset({"requires_grad_", "detach_", "share_memory_", "set_"})
# These write to their running statistics when the flag is on, and neither their names nor their schemas say so.
_UPDATES_STATISTICS: dict[Any, str] = {functional.batch_norm: "training", functional.instance_norm: "use_input_stats"}
COPIES = frozenset(
    {"to", "type", "type_as", "clone", "contiguous", "cpu", "cuda", "half", "float", "double", "bfloat16"}
)
_CONSTANT_INITIALISERS = frozenset({"constant_", "ones_", "zeros_", "eye_", "dirac_"})
# Methods that take only a shape, dtype or device from this argument, besides the `*_like` and `new_*` families.
_TEMPLATE_POSITIONS = {"to": 1, "type_as": 1, "view_as": 1, "expand_as": 1, "reshape_as": 1, "new": 0}


def name_of(func: Any) -> str:
    """The bare name, also of an operator overload such as `aten.add_.Tensor`."""
    return str(getattr(func, "__name__", "")).partition(".")[0]


@functools.lru_cache(4096)
def _is_in_place(func: Any) -> bool:
    name = name_of(func)
    return name in _IN_PLACE_OPERATORS or (name[-1:] == "_" and name[-2:] != "__" and name not in _VALUES_UNTOUCHED)


@functools.lru_cache(4096)
def sets_data(func: Any) -> bool:
    """Whether this is `tensor.data = value`."""
    return name_of(func) == "__set__" and func.__self__.__name__ == "data"


@functools.lru_cache(4096)
def is_random(func: Any) -> bool:
    name = name_of(func)
    if getattr(func, "__module__", None) == "torch.nn.init":
        return name not in _CONSTANT_INITIALISERS
    # A function that is written in Python may draw through the operators that it names.
    return any(map(_is_random_operator, (name, *getattr(getattr(func, "__code__", None), "co_names", ()))))


def _is_random_operator(name: str) -> bool:
    operator = getattr(torch.ops.aten, name, None) if name[:1].isalpha() else None
    overloads: list[str] = getattr(operator, "overloads", list)()
    return any(torch.Tag.nondeterministic_seeded in getattr(operator, overload).tags for overload in overloads)


def written(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Tensor]:
    """The tensors whose values the call changes."""
    if kwargs.get("out") is not None:
        return tensors_in(kwargs["out"])
    if _is_in_place(func) or kwargs.get("inplace"):
        return tensors_in(args[0] if args else next(iter(kwargs.values()), None))
    if (schema := getattr(func, "_schema", None)) is not None and schema.is_mutable:  # a custom operator
        given = {**dict(zip((argument.name for argument in schema.arguments), args, strict=False)), **kwargs}
        return tensors_in([given.get(a.name) for a in schema.arguments if a.alias_info and a.alias_info.is_write])
    if kwargs.get(_UPDATES_STATISTICS.get(func, "")):
        # Real ones are left out: a pass that only finds shapes must not have to draw the weights for them.
        return [t for t in tensors_in([*args[1:3], kwargs.get("running_mean"), kwargs.get("running_var")]) if t.is_meta]
    return []


def template_of(func: Any, args: tuple[Any, ...]) -> Tensor | None:
    """The operand whose values the call does not read, as in `empty_like(template)`."""
    name = name_of(func)
    position = 0 if name.endswith("_like") or name.startswith("new_") else _TEMPLATE_POSITIONS.get(name, len(args))
    is_template = position < len(args) and isinstance(args[position], Tensor)
    return args[position] if is_template and sum(arg is args[position] for arg in args) == 1 else None


def tensors_in(value: Any) -> list[Tensor]:
    """The tensors among nested arguments or results, in order."""
    if isinstance(value, Tensor):
        return [value]
    if type(value) is dict:
        value = value.values()
    elif type(value) is slice:
        value = (value.start, value.stop, value.step)
    elif not isinstance(value, (list, tuple)):
        return []
    return [tensor for item in value if type(item) not in _NUMBERS for tensor in tensors_in(item)]


_NUMBERS = frozenset({int, float, bool})


def map_leaves(change: Callable[[Any], Any], value: Any) -> Any:
    """A copy of nested arguments with `change` applied to every leaf that is not a plain number."""
    kind = type(value)
    if kind in _NUMBERS or kind is torch.Size:
        return value
    if isinstance(value, (list, tuple)):
        items = value if _NUMBERS.issuperset(map(type, value)) else [map_leaves(change, item) for item in value]
        return list(items) if isinstance(value, list) else tuple(items)
    if kind is dict:
        return {key: map_leaves(change, item) for key, item in value.items()}
    if kind is slice:
        return slice(*map_leaves(change, (value.start, value.stop, value.step)))
    return change(value)
