"""Telling code that needs a name from code that only asks whether it is there. Imports no torch."""

from __future__ import annotations

import functools
import linecache
from opcode import opname
from types import CodeType, FrameType
from typing import Any

_ATTRIBUTE_HOOKS = ("__getattribute__", "__getattr__")
_IMPORT_ERRORS = frozenset({"ImportError", "ModuleNotFoundError"})
_CATCH_ALL = frozenset({"Exception", "BaseException"})
_FAILS_WITH = {
    **dict.fromkeys(("IMPORT_NAME", "IMPORT_FROM"), _IMPORT_ERRORS),
    **dict.fromkeys(("LOAD_ATTR", "LOAD_METHOD", "LOAD_SUPER_ATTR"), frozenset({"AttributeError"})),
    **dict.fromkeys(("BINARY_SUBSCR", "BINARY_OP"), frozenset({"TypeError"})),
}


def module_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__"))


def is_library(module: str) -> bool:
    return module.partition(".")[0] == "transformers"


def _is_import_system(frame: FrameType) -> bool:
    return frame.f_code.co_filename.startswith("<frozen importlib") or module_of(frame) == "importlib"


def reader(frame: Any) -> FrameType:
    """The frame that asked, past attribute hooks and the import system."""
    while frame.f_back and (
        frame.f_code.co_name in _ATTRIBUTE_HOOKS or "<frozen importlib" in frame.f_code.co_filename
    ):
        frame = frame.f_back
    return frame


def is_by_syntax(frame: FrameType) -> bool:
    """Whether the frame reads or imports with Python's syntax, and not with `hasattr`, `getattr` or `find_spec`."""
    return instruction(frame) in _FAILS_WITH


def instruction(frame: FrameType) -> str:
    code, at = frame.f_code.co_code, frame.f_lasti
    while opname[code[at]] == "CACHE":
        at -= 2
    while opname[code[at]] == "EXTENDED_ARG":
        at += 2
    return opname[code[at]]


def needs_attribute(frame: FrameType) -> bool:
    """Whether the frame is about to fail: it reads by syntax, and catches nothing."""
    errors = _FAILS_WITH.get(instruction(frame))
    return errors is not None and _caught(frame)[0].isdisjoint(errors | _CATCH_ALL)


def needs_import(frame: Any) -> bool:
    """The same for an import, which may also be tried by whoever imports or calls the importing code."""
    if not needs_attribute(frame):
        return False
    package, is_imported = module_of(frame).partition(".")[0], True
    while frame.f_back is not None:
        is_imported = is_imported and frame.f_code.co_name == "<module>" and _is_import_system(frame.f_back)
        frame = frame.f_back
        while frame.f_back is not None and _is_import_system(frame):
            frame = frame.f_back
        module = module_of(frame)
        if is_imported and not is_library(module):
            errors = _IMPORT_ERRORS | _CATCH_ALL
        else:
            errors = _IMPORT_ERRORS if module.partition(".")[0] == package else frozenset()
        if errors and _caught(frame)[1] & errors:
            return False
    return True


def _caught(frame: FrameType) -> tuple[frozenset[str], frozenset[str]]:
    """The errors that the frame handles where it stands, and those of them that it does not raise again."""
    code = frame.f_code
    if not getattr(code, "co_exceptiontable", True):
        return frozenset(), frozenset()
    linecache.lazycache(code.co_filename, frame.f_globals)
    return _caught_at(code.co_filename, code, frame.f_lineno)


@functools.lru_cache(4096)
def _caught_at(file: str, code: CodeType, line: int) -> tuple[frozenset[str], frozenset[str]]:
    blocks = _guarded_blocks("".join(linecache.getlines(file)))
    if blocks is None:  # without the source, any handler in the function may be this line's
        named = frozenset(code.co_names)
        return named, named
    around = [(names, raises) for lines, names, raises in blocks if line in lines and code.co_firstlineno <= lines[0]]
    return (
        frozenset().union(*(names for names, _ in around)),
        frozenset().union(*(names for names, raises in around if not raises)),
    )


@functools.lru_cache(16)
def _guarded_blocks(source: str) -> list[tuple[range, set[str], bool]] | None:
    """(lines, error names, whether the handler ends by raising) for each `except`, and each `with suppress(...)`."""
    import ast

    def names_in(*nodes: Any) -> set[str]:
        return {getattr(part, "id", "") or getattr(part, "attr", "") for node in nodes for part in ast.walk(node)}

    try:
        nodes: list[Any] = list(ast.walk(ast.parse(source)))
    except SyntaxError:  # the file has changed since it was imported
        return None
    blocks = []
    for node in nodes:
        if hasattr(node, "handlers") or isinstance(node, ast.With):
            lines = range(node.lineno, (node.body[-1].end_lineno or 0) + 1)
            if isinstance(node, ast.With):
                blocks.append((lines, names_in(*node.items), False))
            for handler in getattr(node, "handlers", ()):
                names = names_in(handler.type) if handler.type else set(_CATCH_ALL)
                blocks.append((lines, names, isinstance(handler.body[-1], ast.Raise)))
    return blocks if source else None
