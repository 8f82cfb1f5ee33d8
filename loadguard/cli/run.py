"""`loadguard run`: an unchanged program, with the patches on."""

from __future__ import annotations

import argparse
import builtins
import functools
import importlib.util
import os
import runpy
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

from loadguard.cli import InputError, children

HELP = "run a Python program with the patches on"
DESCRIPTION = """Run a script or module as `python` would, after loadguard.install(). The arguments and the exit status
are the program's. Every Python process that it starts is guarded too."""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [options] (SCRIPT | -m MODULE) [ARGUMENT ...]"
    parser.add_argument("-m", dest="is_module", action="store_true", help="the program is a module, as for python -m")
    parser.add_argument("--strict", action="store_true", help="stop if a patch does not fit its library")
    parser.add_argument("-v", "--verbose", action="store_true", help="print every repair to standard error")
    parser.add_argument("program", nargs=argparse.REMAINDER, help="the script or module, then its own arguments")


def prepare(arguments: argparse.Namespace) -> Callable[[], object]:
    """Set the process up as `python` would have, and return what starts the program."""
    argv = arguments.program[1:] if arguments.program[:1] == ["--"] else arguments.program
    if not argv:
        raise InputError("name a script, or a module after -m")
    children.guard(arguments.strict, arguments.verbose)
    sys.argv = list(argv)
    return _module(argv[0]) if arguments.is_module else _script(argv[0])


def _search_first(folder: str) -> None:
    if not (getattr(sys.flags, "safe_path", False) or sys.flags.isolated):
        sys.path[0] = folder


def _module(name: str) -> Callable[[], object]:
    _search_first(os.getcwd())
    # Looking further than the top package would run the program's code inside our error handling.
    package = name.partition(".")[0]
    if not package or importlib.util.find_spec(package) is None:
        raise InputError(f"no module named {name}")
    _new_main()
    return functools.partial(runpy._run_module_as_main, name)  # type: ignore[attr-defined]  # what python -m calls


def _script(name: str) -> Callable[[], object]:
    import pkgutil

    path = os.path.abspath(name)
    if pkgutil.get_importer(path) is not None:  # a folder or zip file that has a __main__.py
        _search_first(path)
        return functools.partial(runpy.run_path, name, run_name="__main__")
    try:
        with open(path, "rb") as file:
            source = file.read()
    except OSError as error:
        raise InputError(f"{name}: {error.strerror}") from error
    _search_first(os.path.dirname(os.path.realpath(path)))
    namespace = _new_main()
    namespace.update(__file__=path, __cached__=None)
    return lambda: exec(compile(source, path, "exec", dont_inherit=True), namespace)


def _new_main() -> dict[str, Any]:
    """runpy's public functions take __main__ away again while threads and exit handlers may still need it."""
    main = sys.modules["__main__"] = ModuleType("__main__")
    vars(main).update(__builtins__=builtins)
    return vars(main)
