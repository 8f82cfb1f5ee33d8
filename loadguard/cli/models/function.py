"""Calling `module:function` or `file.py:function` of the user's own."""

from __future__ import annotations

import functools
import importlib
import os
import re
import sys
from typing import Any

from loadguard.cli import InputError


def is_function(name: str) -> bool:
    return bool(re.fullmatch(r"([\w.]+|.+\.py):[\w.]+", name)) and not os.path.exists(name)


def call(name: str) -> Any:
    module, _, path = name.rpartition(":")
    folder, module = os.path.split(module.removesuffix(".py")) if module.endswith(".py") else ("", module)
    if (folder := os.path.abspath(folder)) not in sys.path:
        sys.path.insert(0, folder)
    try:
        found: Any = importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise InputError(f"{name}: no module named {error.name}") from error
    function = functools.reduce(lambda owner, step: getattr(owner, step, None), path.split("."), found)
    if not callable(function):
        raise InputError(f"{name}: {module} has no function {path}")
    return function()
