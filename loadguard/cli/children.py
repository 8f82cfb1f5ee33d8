"""Guarding every Python process that this one starts, through a `sitecustomize` on its PYTHONPATH."""

from __future__ import annotations

import os
import re
import sys
from collections.abc import Callable, Mapping
from types import ModuleType
from typing import Any, NamedTuple

import wrapt

import loadguard

VARIABLE = "LOADGUARD_CHILDREN"  # "on", then the options
STARTUP = os.path.join(os.path.dirname(os.path.abspath(__file__)), "startup")


class _Options(NamedTuple):
    strict: bool
    verbose: bool

    def __reduce__(self) -> tuple[Any, ...]:
        return guard, tuple(self)  # guards the process that unpickles it


_options: _Options | None = None
_is_hooked = False


def guard(strict: bool, verbose: bool) -> None:
    """Guard this process and those that it starts."""
    loadguard.install(strict=strict)
    if verbose and not (_options and _options.verbose):
        _print_repairs()
    pass_on(strict, verbose)


def guard_as_child() -> None:
    if words := os.environ.get(VARIABLE, "").split():
        guard("strict" in words, "verbose" in words)


def pass_on(strict: bool, verbose: bool) -> Callable[[], None]:
    """Guard the processes that this one starts. Returns what undoes that."""
    global _options, _is_hooked
    outer, _options = _options, _Options(strict, verbose)
    variables = _variables(os.environ, _options)
    before = {name: os.environ.get(name) for name in variables}
    os.environ.update(variables)
    if not _is_hooked:
        _is_hooked = True
        wrapt.register_post_import_hook(_extend_popen, "subprocess")
        wrapt.register_post_import_hook(_extend_spawn, "multiprocessing.spawn")

    def undo() -> None:
        global _options
        _options = outer
        for name, value in before.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value

    return undo


def _variables(environment: Mapping[str, Any], options: _Options) -> dict[str, str]:
    given = os.fsdecode(environment.get("PYTHONPATH", ""))
    others = [entry for entry in given.split(os.pathsep) if entry != STARTUP] if given else []
    words = ["on", *(name for name, is_set in options._asdict().items() if is_set)]
    return {"PYTHONPATH": os.pathsep.join([STARTUP, *others]), VARIABLE: " ".join(words)}


def _extend_popen(subprocess: ModuleType) -> None:
    """A program may give its child an environment of its own making, or set PYTHONPATH itself."""

    def with_variables(wrapped: Any, instance: Any, args: Any, kwargs: Any) -> Any:
        given = os.environ if kwargs.get("env") is None else kwargs["env"]
        is_plain = len(args) <= 1 and isinstance(given, Mapping) and all(isinstance(name, str) for name in given)
        if _options and is_plain and (VARIABLE in given or _is_python(args[0] if args else kwargs.get("args"))):
            variables = _variables(given, _options)
            if any(given.get(name) != value for name, value in variables.items()):
                kwargs = {**kwargs, "env": {**given, **variables}}
        return wrapped(*args, **kwargs)

    wrapt.wrap_function_wrapper(subprocess, "Popen.__init__", with_variables)


def _is_python(command: Any) -> bool:
    program = command[0] if isinstance(command, list | tuple) and command else command
    if not isinstance(program, str | bytes | os.PathLike):
        return False
    name = os.fsdecode(program)
    return name == sys.executable or bool(re.fullmatch(r"python[\d.]*(\.exe)?", os.path.basename(name)))


def _extend_spawn(spawn: ModuleType) -> None:
    """For children that inherit -I or -E. Each unpickles this data before the program, and ignores unknown keys."""

    def with_guard(wrapped: Any, instance: Any, args: Any, kwargs: Any) -> dict[str, Any]:
        data: dict[str, Any] = wrapped(*args, **kwargs)
        return {**data, "loadguard": _options} if _options and sys.flags.ignore_environment else data

    wrapt.wrap_function_wrapper(spawn, "get_preparation_data", with_guard)


def _print_repairs() -> None:
    import logging

    handler = logging.StreamHandler()
    handler.setFormatter(logging.Formatter("loadguard: %(message)s"))
    logger = logging.getLogger("loadguard")
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    logger.propagate = False
