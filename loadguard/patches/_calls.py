"""Helpers for writing wrappers."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from typing import Any

Args = tuple[Any, ...]
Kwargs = dict[str, Any]
Function = Callable[..., Any]
Wrapper = Callable[[Function, Any, Args, Kwargs], Any]


@functools.lru_cache(256)
def _positional_names(function: Function) -> tuple[str, ...]:
    return tuple(inspect.signature(function).parameters)


def named(wrapped: Function, args: Args, kwargs: Kwargs) -> Kwargs:
    """The arguments that were given, all by name. Positions differ between versions of a library."""
    is_bound = inspect.ismethod(wrapped)
    names = _positional_names(wrapped.__func__ if is_bound else wrapped)[is_bound:]  # type: ignore[attr-defined]
    return {**dict(zip(names, args, strict=False)), **kwargs}


class _ClassMethod(classmethod):  # type: ignore[type-arg]
    __wrapped__: Any = None  # read-only on classmethod itself


def inside_classmethod(wrapper: Wrapper) -> Callable[[Any, Any], Any]:
    """Make `wrapper` the method's `__func__`, so that it survives libraries that rebuild the method from that."""

    def wrap(original: Any, switch: Any) -> Any:
        @functools.wraps(original.__func__)
        def method(cls: type, /, *args: Any, **kwargs: Any) -> Any:
            wrapped = original.__get__(None, cls)
            return wrapper(wrapped, cls, args, kwargs) if switch.on else wrapped(*args, **kwargs)

        return _ClassMethod(method)

    return wrap


def source_of(args: Args, kwargs: Kwargs) -> Any:
    """The folder, file or repository that a `from_pretrained` or `from_single_file` was given."""
    source = args[0] if args else next((v for k, v in kwargs.items() if k.startswith("pretrained_model_")), None)
    return f"{source}/{kwargs['subfolder']}" if isinstance(source, str) and kwargs.get("subfolder") else source
