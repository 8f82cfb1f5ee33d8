"""Putting one wrapper on one function, and taking it off again."""

from __future__ import annotations

import contextlib
import functools
import inspect
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any, cast

import wrapt

from loadguard.catalogue import Target


class ShapeError(Exception):
    """The target is not what the wrapper was written for."""


class Switch:
    """Turns a wrapper off, for when someone else's wrapper or alias keeps it from being removed."""

    __slots__ = ("on",)

    def __init__(self) -> None:
        self.on = True


@functools.lru_cache(256)
def parameter_names(function: Callable[..., Any]) -> tuple[str, ...]:
    """Worked out once for all the wrappers of a function, which is when it is wrapped and not during a load."""
    if hasattr(function, "__wrapped__") and "__signature__" not in vars(function):
        return parameter_names(function.__wrapped__)
    return tuple(inspect.signature(function).parameters)


def resolve(target: Target) -> tuple[Any, str, Any]:
    """(owner, name, function), if the target has the shape that the catalogue says."""
    try:
        owner, name, original = wrapt.resolve_owner(target.module, target.path)
    except (AttributeError, ImportError) as error:
        raise ShapeError(f"{target.module} has no {target.path}") from error
    present = parameter_names(getattr(original, "__func__", original)) if target.params else ()
    if absent := [parameter for parameter in target.params if parameter not in present]:
        raise ShapeError(f"{target.module}.{target.path} takes no {', '.join(absent)}")
    return owner, name, original


def _rebind_aliases(name: str, old: object, new: object) -> None:
    """Follow `from module import name`, which copies the function to where wrapping its module does not reach."""
    for module in list(sys.modules.values()):
        if issubclass(type(module), ModuleType):
            # Ordinary attribute access would make a lazy module load itself.
            namespace = object.__getattribute__(module, "__dict__")
            if namespace.get(name) is old:
                namespace[name] = new


def _closes_over(function: Any, handle: object) -> bool:
    """Whether `function` calls `handle` from a closure with no `__wrapped__`, which is how torch.compile patches."""
    cells = getattr(function, "__closure__", None) or ()
    with contextlib.suppress(ValueError):  # an empty cell
        return any(wrapt.is_wrapped_by(cell.cell_contents, handle) for cell in cells)
    return False


def _as_method(original: Any, wrapper: Callable[..., Any], switch: Switch) -> Any:
    """An ordinary function: libraries compare methods by identity and call them unbound, and compilers trace them."""

    @functools.wraps(original)
    def method(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        wrapped = original.__get__(self, type(self))
        return wrapper(wrapped, self, args, kwargs) if switch.on else wrapped(*args, **kwargs)

    return method


def _as_function(original: Any, wrapper: Callable[..., Any], switch: Switch) -> Any:
    """An ordinary function, which pickles by name and copies as the original does."""

    @functools.wraps(original)
    def function(*args: Any, **kwargs: Any) -> Any:
        return wrapper(original, None, args, kwargs) if switch.on else original(*args, **kwargs)

    return function


class _StaticMethod(staticmethod):
    __wrapped__: Any = None  # read-only on staticmethod itself


class _ClassMethod(classmethod):
    __wrapped__: Any = None  # read-only on classmethod itself


def _as_classmethod(original: Any, wrapper: Callable[..., Any], switch: Switch) -> Any:
    """The wrapper is the `__func__`, so it survives libraries that rebuild a class method from that."""

    @functools.wraps(original.__func__)
    def method(cls: type, /, *args: Any, **kwargs: Any) -> Any:
        wrapped = original.__get__(None, cls)
        return wrapper(wrapped, cls, args, kwargs) if switch.on else wrapped(*args, **kwargs)

    handle = _ClassMethod(method)
    handle.__wrapped__ = original
    return handle


class Wrap:
    """A wrapper, or an added class attribute, that is in place."""

    owner: Any

    def __init__(self, target: Target, wrapper: Callable[..., Any]) -> None:
        self.switch = Switch()
        self.added = target.added
        if target.added:
            self._add(target, wrapper)
        else:
            self._wrap(target, wrapper)

    def _add(self, target: Target, attribute: Any) -> None:
        owner_path, _, self.name = target.path.rpartition(".")
        try:
            self.owner = wrapt.resolve_path(target.module, owner_path)[2]
        except (AttributeError, ImportError) as error:
            raise ShapeError(f"{target.module} has no {owner_path}") from error
        if self.name in vars(self.owner):
            raise ShapeError(f"{target.module}.{target.path} exists already")
        self.handle = attribute
        setattr(self.owner, self.name, attribute)

    def _wrap(self, target: Target, wrapper: Callable[..., Any]) -> None:
        self.owner, self.name, self.original = resolve(target)

        def make(original: Any) -> Any:
            if target.plain:
                return functools.wraps(original)(wrapper(original, self.switch))
            if isinstance(original, classmethod):
                return _as_classmethod(original, wrapper, self.switch)
            if isinstance(self.owner, type) and inspect.isfunction(original):
                return _as_method(original, wrapper, self.switch)
            if isinstance(original, staticmethod):
                handle = _StaticMethod(_as_function(original.__func__, wrapper, self.switch))
                handle.__wrapped__ = original
                return handle
            return _as_function(original, wrapper, self.switch)

        self.handle = wrapt.wrap_object(self.owner, self.name, cast(Any, make))
        if isinstance(self.owner, ModuleType):
            _rebind_aliases(self.name, self.original, self.handle)

    def is_in_place(self) -> bool:
        current = vars(self.owner).get(self.name)
        handles = (self.handle, self.handle.__func__) if type(self.handle) is _ClassMethod else (self.handle,)
        return any(wrapt.is_wrapped_by(current, handle) or _closes_over(current, handle) for handle in handles)

    def remove(self) -> None:
        self.switch.on = False
        if self.added:
            if vars(self.owner).get(self.name) is self.handle:
                delattr(self.owner, self.name)
            return
        inner = self.handle.__wrapped__
        with contextlib.suppress(wrapt.WrapperNotFoundError, wrapt.WrapperNotOutermostError, wrapt.PathResolutionError):
            wrapt.unwrap_object(self.owner, self.name, self.handle)
        if isinstance(self.owner, ModuleType):
            _rebind_aliases(self.name, self.handle, inner)


class WrapEach:
    """The wrappers of `*.method`: that of every class in a module that defines one."""

    def __init__(self, target: Target, wrapper: Callable[..., Any]) -> None:
        method = target.path.removeprefix("*.")
        classes = vars(sys.modules[target.module]).items()
        own = [name for name, cls in classes if isinstance(cls, type) and cls.__module__ == target.module]
        paths = [f"{name}.{method}" for name in own if method in vars(getattr(sys.modules[target.module], name))]
        if not paths:
            raise ShapeError(f"{target.module} has no class with a {method}")
        self.wraps = [Wrap(target._replace(path=path), wrapper) for path in paths]

    def is_in_place(self) -> bool:
        return all(wrap.is_in_place() for wrap in self.wraps)

    def remove(self) -> None:
        for wrap in self.wraps:
            wrap.remove()
