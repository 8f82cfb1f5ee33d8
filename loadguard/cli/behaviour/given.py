"""The inputs that the user gives with --inputs."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from loadguard.cli import InputError
from loadguard.cli.behaviour.arithmetic import Repeatable
from loadguard.cli.models import function
from loadguard.cli.models.request import library, read_json

Arguments = tuple[tuple[Any, ...], dict[str, Any]]


def read(name: str) -> Arguments:
    if function.is_function(name):
        torch.manual_seed(0)
        with Repeatable(widens=False):
            given = function.call(name)
        return ((), dict(given)) if isinstance(given, Mapping) else (given if type(given) is tuple else (given,), {})
    path = Path(name)
    if path.suffix.lower() != ".safetensors":
        return (), {key: _as_tensor(value, f"{path}: {key}") for key, value in read_json(path).items()}
    try:
        return (), library("safetensors.torch").load_file(path)
    except (OSError, library("safetensors").SafetensorError) as error:
        raise InputError(f"{path}: {error}") from error


def _as_tensor(value: Any, where: str) -> Any:
    """A list of numbers is a tensor. Text and lone numbers stay as they are."""
    first = value
    while isinstance(first, list) and first:
        first = first[0]
    if not isinstance(value, list) or not isinstance(first, int | float):
        return value
    try:
        return torch.tensor(value)
    except (TypeError, ValueError, RuntimeError) as error:
        raise InputError(f"{where} is not an array: {error}") from error
