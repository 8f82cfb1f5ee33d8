"""Keep frozen what a custom constructor froze. transformers 5 makes every loaded float parameter trainable."""

from __future__ import annotations

from typing import Any

from loadguard.core.model.slots import parameter_at
from loadguard.patches.arguments import Args, Function, Kwargs, named
from loadguard.patches.legacy.callers import is_library


def set_parameter(wrapped: Function, _: None, args: Args, kwargs: Kwargs) -> Any:
    model = args[0] if args else kwargs["model"]
    if is_library(type(model).__module__):
        return wrapped(*args, **kwargs)
    name = named(wrapped, args, kwargs)["target_name"]
    built = parameter_at(model, name)
    result = wrapped(*args, **kwargs)
    if built is not None and not built.requires_grad and (loaded := parameter_at(model, name)) is not None:
        loaded.requires_grad_(False)
    return result
