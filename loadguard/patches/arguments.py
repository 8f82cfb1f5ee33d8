"""Helpers for writing wrappers."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any

from loadguard.wrapping import parameter_names

Args = tuple[Any, ...]
Kwargs = dict[str, Any]
Function = Callable[..., Any]


def named(wrapped: Function, args: Args, kwargs: Kwargs) -> Kwargs:
    """The arguments that were given, all by name. Positions differ between versions of a library."""
    is_bound = inspect.ismethod(wrapped)
    names = parameter_names(wrapped.__func__ if is_bound else wrapped)[is_bound:]  # type: ignore[attr-defined]
    return {**dict(zip(names, args, strict=False)), **kwargs}


def source_of(args: Args, kwargs: Kwargs) -> Any:
    """The folder, file or repository that a `from_pretrained` or `from_single_file` was given."""
    source = args[0] if args else next((v for k, v in kwargs.items() if k.startswith("pretrained_model_")), None)
    return f"{source}/{kwargs['subfolder']}" if isinstance(source, str) and kwargs.get("subfolder") else source
