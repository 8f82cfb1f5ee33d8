"""Every place in which a model holds a tensor."""

from __future__ import annotations

import functools
import operator
import types
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

PARAMETER = "parameter"
BUFFER = "buffer"
NON_PERSISTENT = "non-persistent buffer"
ATTRIBUTE = "attribute"
SAVED = (PARAMETER, BUFFER)
NON_PARAMETERS = (BUFFER, NON_PERSISTENT, ATTRIBUTE)

Holders = dict[int, tuple[str, Any]]  # id -> name, value

_MAX_NESTING = 8
_TORCH_STATE_COUNT = len(vars(nn.Module()))
_TORCH_STATE = frozenset(vars(nn.Module())) | {"_hf_hook"}
_SCALARS = frozenset({int, float, bool, str, bytes, type(None), torch.dtype, torch.device, torch.Size})
_is_not_none = functools.partial(operator.is_not, None)
_OPAQUE = (nn.Module, type, types.ModuleType, types.FunctionType, types.MethodType)


class Slot(NamedTuple):
    name: str
    tensor: Tensor
    kind: str
    module: nn.Module
    key: str
    path: tuple[Any, ...] = ()  # from the attribute `key` down through lists, tuples, dicts and helper objects

    def current(self) -> Any:
        """The tensor that the place holds by now, or None."""
        if self.kind == ATTRIBUTE:
            tensor = _get(vars(self.module), (self.key, *self.path))
            return tensor if issubclass(type(tensor), Tensor) else None
        try:
            return (self.module._parameters if self.kind == PARAMETER else self.module._buffers)[self.key]
        except (KeyError, RuntimeError):  # the second from a scripted module
            return None

    def now(self) -> Slot:
        """The same place with the tensor that it holds by now. Unchanged if the place is gone."""
        tensor = self.current()
        return self if tensor is None or tensor is self.tensor else self.holding(tensor)

    def holding(self, tensor: Tensor | None) -> Slot:
        return tuple.__new__(type(self), (self.name, tensor, *self[2:]))

    def put(self, tensor: Tensor) -> None:
        """Set the tensor, past any `__setattr__` or swapped `register_parameter`."""
        if self.kind == ATTRIBUTE:
            _put(vars(self.module), (self.key, *self.path), tensor)
        else:
            (self.module._parameters if self.kind == PARAMETER else self.module._buffers)[self.key] = tensor


def _entry(held: Any, key: str) -> Any:
    return held[key] if key in held else None  # noqa: SIM401  A scripted module's tables have no `get`.


def _entries(holder: Any) -> Any:
    return holder if issubclass(type(holder), (list, tuple, dict)) else vars(holder)


def _get(holder: Any, path: tuple[Any, ...]) -> Any:
    try:
        for step in path:
            holder = _entries(holder)[step]
    except (LookupError, TypeError, ReferenceError):
        return None
    return holder


def _put(holder: Any, path: tuple[Any, ...], tensor: Tensor) -> Any:
    if not path:
        return tensor
    entries = _entries(holder)
    value = _put(entries[path[0]], path[1:], tensor)
    if not isinstance(entries, tuple):
        entries[path[0]] = value
        return holder
    items = (*entries[: path[0]], value, *entries[path[0] + 1 :])
    return getattr(holder, "_make", type(holder))(items)


def children_of(module: nn.Module) -> list[nn.Module]:
    """Also of a module that is being built or unpickled, and has no state yet."""
    return [child for child in vars(module).get("_modules", {}).values() if child is not None]


def modules(model: nn.Module) -> Iterator[tuple[str, nn.Module]]:
    """(prefix, module) in `state_dict` order. Unlike `named_modules`, the cost does not grow with depth."""
    pending = [("", model)]
    parents: dict[int, str] = {}
    while pending:
        prefix, module = entry = pending.pop()
        if module._modules:
            if id(module) in parents and prefix.startswith(parents[id(module)]):
                continue  # it holds itself, through a child that points back
            parents[id(module)] = prefix
            for key, child in list(module._modules.items())[::-1]:
                if child is not None:
                    pending.append((f"{prefix}{key}.", child))
        yield entry


def all_modules(model: nn.Module) -> list[nn.Module]:
    """The same modules with no names and in no order, several times faster. One with no children may come twice."""
    found, parents = [model], set()
    for module in found:
        children = module.__dict__.get("_modules")
        if children and id(module) not in parents:
            parents.add(id(module))
            found += filter(_is_not_none, children.values())
    return found


def locate(model: nn.Module, name: str) -> tuple[nn.Module | None, str]:
    """The module that holds the tensor `name` just now, and its key there."""
    *path, key = name.split(".")
    module: Any = model
    for step in path:
        if (module := _entry(module._modules, step)) is None:
            break
    return module, key


def parameter_at(model: nn.Module, name: str) -> Tensor | None:
    module, key = locate(model, name)
    return None if module is None else _entry(module._parameters, key)


def slots(
    model: nn.Module, *, recurse: bool = True, attributes: bool = True, holders: Holders | None = None
) -> list[Slot]:
    """Parameters, buffers and tensor attributes. A tensor that is held under two names is there twice.

    `holders` is given every attribute and hook that might hold more.
    """
    found: list[Slot] = []
    tensorless: set[int] = set()  # such as the config that every layer holds
    new = tuple.__new__
    for prefix, module in modules(model) if recurse else [("", model)]:
        for key, tensor in module._parameters.items():
            if tensor is not None:
                found.append(new(Slot, (prefix + key, tensor, PARAMETER, module, key, ())))
                if holders is not None and (tensor.__dict__ or tensor._backward_hooks) and _is_plain_meta(tensor):
                    for extra in (*tensor.__dict__.values(), *(tensor._backward_hooks or {}).values()):
                        holders[id(extra)] = f"an attribute or hook of {prefix}{key}", extra
        for key, tensor in module._buffers.items():
            if isinstance(tensor, Tensor):
                kind = NON_PERSISTENT if key in module._non_persistent_buffers_set else BUFFER
                found.append(new(Slot, (prefix + key, tensor, kind, module, key, ())))
        if not attributes:
            continue
        own = module.__dict__
        keys = list(own)  # another thread's forward may be changing them
        # Module.__init__ sets its own attributes first, and `_modules` last.
        is_in_order = len(keys) >= _TORCH_STATE_COUNT and keys[_TORCH_STATE_COUNT - 1] == "_modules"
        for key in keys[_TORCH_STATE_COUNT:] if is_in_order else keys:
            if type(value := own.get(key)) in _SCALARS or key in _TORCH_STATE or id(value) in tensorless:
                continue
            if type(value) is tuple and _SCALARS.issuperset(map(type, value)):
                continue
            if holders is not None:
                holders[id(value)] = prefix + key, value
            held = list(_held(value, (), False, set()))
            if not held:
                tensorless.add(id(value))
            for path, tensor in held:
                name = prefix + key + "".join(f"[{step!r}]" for step in path)
                found.append(Slot(name, tensor, ATTRIBUTE, module, key, path))
        if holders is not None and (module._forward_hooks or module._forward_pre_hooks):
            for hook in (*dict.values(module._forward_pre_hooks), *dict.values(module._forward_hooks)):
                if id(hook) not in holders:
                    holders[id(hook)] = f"a hook of {prefix[:-1] or 'the model'}", hook
    return found


def _is_plain_meta(weight: Tensor) -> bool:
    """A quantized weight keeps its own data among its attributes."""
    return type(weight) is nn.Parameter and weight.is_meta


def _held(value: Any, path: tuple[Any, ...], in_object: bool, above: set[int]) -> Iterator[tuple[Any, Tensor]]:
    """None of the value's own code runs: it may be a dead proxy, or a dict whose keys hide its methods."""
    kind = type(value)
    if issubclass(kind, Tensor):
        # A helper object may be a trainer or an optimizer, whose real tensors are not the model's.
        if not in_object or (value.is_meta and not isinstance(value, nn.Parameter)):
            yield path, value
        return
    if len(path) >= _MAX_NESTING or id(value) in above:
        return
    if issubclass(kind, (list, tuple)):
        entries = dict(enumerate((list if issubclass(kind, list) else tuple).__iter__(value)))
    elif issubclass(kind, dict):
        entries = dict(list(dict.items(value)))
    elif in_object or issubclass(kind, _OPAQUE) or not _has_own_dict(kind):
        return
    else:
        entries, in_object = dict(object.__getattribute__(value, "__dict__")), True
    if not _SCALARS.issuperset(map(type, entries.values())):
        for step, item in entries.items():
            if type(item) not in _SCALARS:
                yield from _held(item, (*path, step), in_object, above | {id(value)})


def _has_own_dict(kind: type) -> bool:
    """A proxy's is a property, which would wake it."""
    descriptor = next((vars(base)["__dict__"] for base in kind.__mro__ if "__dict__" in vars(base)), None)
    return bool(kind.__dictoffset__) and type(descriptor) in (types.GetSetDescriptorType, types.MemberDescriptorType)
