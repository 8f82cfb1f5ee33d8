"""A call of `save_pretrained`, whose arguments the steps read and replace by name."""

from __future__ import annotations

import os
from typing import Any

from loadguard.patches.arguments import Args, Function, Kwargs


def is_valid(arguments: Kwargs, args: Args, kwargs: Kwargs) -> bool:
    """False for a call that the library is going to reject in its own words."""
    given = arguments.get("save_directory")
    folder = os.fspath(given) if isinstance(given, (str, os.PathLike)) else None
    is_folder = isinstance(folder, str) and folder != "" and not os.path.isfile(folder)
    return is_folder and len(arguments) == len(args) + len(kwargs) and "kwargs" not in arguments


def by_name(wrapped: Function, args: Args) -> Function:
    """Takes arguments by name, and passes by position those that the caller did: other wrappers may rely on it."""

    def call(**arguments: Any) -> Any:
        items = list(arguments.items())
        return wrapped(*(value for _, value in items[: len(args)]), **dict(items[len(args) :]))

    return call
