"""Refusing an unfilled tensor when a forward pass reads it. One that nothing reads is no fault.

For the time of one module call, each unfilled tensor belongs to a subclass of its own class, so that torch shows us the
calls that it takes part in, and no others.
"""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable, Iterable
from typing import Any

from torch import Tensor

from loadguard.core.model import markers
from loadguard.core.model.unfilled import lacks_value
from loadguard.core.recording.torch_calls import COPIES, name_of, sets_data, template_of, tensors_in, written
from loadguard.core.tensors import plain_torch, runs_eagerly, storages_of, unobserved
from loadguard.report import LoadError

_LOOKUPS = frozenset({"embedding", "embedding_bag", "index_select", "gather", "__getitem__"})
_NUMBERS = frozenset({"item", "tolist", "__bool__", "__int__", "__float__", "__index__"})

_followed: dict[int, tuple[Callable[[], Tensor | None], Tensor, Uses]] = {}  # by id: the tensor, its origin, who asks


class Uses:
    """Follows unfilled tensors and what is derived from them without a read: views, copies and meta results."""

    def __init__(self, unfilled: Iterable[Tensor], refuse: Callable[[Exception | None], None]) -> None:
        """`refuse` is given torch's own error, if there is one."""
        self.refuse = refuse
        self.ids: set[int] = set()
        for tensor in unfilled:
            self.follow(tensor, tensor)

    def follow(self, tensor: Tensor, origin: Tensor) -> None:
        if not _is_followed(tensor):
            # A weak reference to a parameter would keep torch from swapping it.
            _followed[id(tensor)] = (lambda: origin) if tensor is origin else weakref.ref(tensor), origin, self
            self.ids.add(id(tensor))
            tensor.__class__ = _following(_own_class(tensor))

    def close(self) -> None:
        while self.ids:
            entry = _followed.get(key := self.ids.pop())
            if entry is not None and entry[2] is self:
                _followed.pop(key, None)
                if (tensor := entry[0]()) is not None:
                    tensor.__class__ = _own_class(tensor)


def release(tensors: Iterable[Tensor]) -> None:
    """Stop following tensors that a load, in the middle of a forward pass, is about to fill."""
    for tensor in tensors if _followed else ():
        if (entry := _followed.get(id(tensor))) and entry[1] is tensor and _followed.pop(id(tensor), None):
            tensor.__class__ = _own_class(tensor)


def _is_followed(tensor: Tensor) -> bool:
    entry = _followed.get(id(tensor))
    return entry is not None and entry[0]() is tensor


def _own_class(tensor: Tensor) -> type:
    return vars(type(tensor)).get("_followed_class", type(tensor))


@functools.cache
def _following(own: type) -> type:
    members = {
        "__slots__": (),
        "__module__": own.__module__,
        "_followed_class": own,
        "__new__": lambda _, *args, **kwargs: own(*args, **kwargs),  # for `type(parameter)(data)`
        "__torch_function__": classmethod(_on_call),
    }
    return type(own)(own.__name__, (own,), members)


@runs_eagerly
def _on_call(cls: type, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
    kwargs = kwargs or {}
    operands = tensors_in((args, kwargs))
    entries = ((tensor, _followed.get(id(tensor))) for tensor in operands)  # another thread's call may end any time
    followed = [(tensor, *entry[1:]) for tensor, entry in entries if entry and entry[0]() is tensor]
    for tensor in operands:
        if type(tensor) is not _own_class(tensor):
            tensor.__class__ = _own_class(tensor)
    try:
        with unobserved():
            ignored = {
                id(template_of(func, args)),
                *map(id, args[:1] if sets_data(func) else written(func, args, kwargs)),
            }
        read = [entry for entry in followed if id(entry[0]) not in ignored]
        try:
            result = func(*args, **kwargs)
        except RuntimeError as error:
            if read and not isinstance(error, LoadError) and "meta" in str(error).lower():
                read[0][2].refuse(error)
            raise
        if name_of(func) in _NUMBERS or tensors_in(result):
            with plain_torch():
                for tensor, origin, uses in read:
                    _judge(name_of(func), tensor, origin, uses, tensors_in(result))
        return result
    finally:
        for tensor, _, _ in followed:
            if _is_followed(tensor):
                tensor.__class__ = _following(_own_class(tensor))


def _judge(name: str, tensor: Tensor, origin: Tensor, uses: Uses, results: list[Tensor]) -> None:
    if not lacks_value(origin) or (name == "__get__" and results[0] is tensor.grad):
        return
    own = {id(storage) for _, storage in storages_of(tensor)}
    are_views = all(own.intersection(id(storage) for _, storage in storages_of(result)) for result in results)
    if markers.is_partly_written(origin) and (are_views or name in _LOOKUPS or name in COPIES):
        return  # the rest of it may be padding
    if not results or not (are_views or name in COPIES or all(result.is_meta for result in results)):
        uses.refuse(None)
        return uses.close()  # it is allowed
    for result in results:
        uses.follow(result, origin)
