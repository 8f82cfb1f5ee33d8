"""The code behind a custom class, and the names that it uses. It is read from code objects, and nothing is run."""

from __future__ import annotations

import functools
import sys
from collections.abc import Iterator
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import transformers
from torch import nn

from loadguard.catalogue.behaviours import IS_VERSION_5
from loadguard.catalogue.legacy import REMOVED_FROM_CACHES, REMOVED_FROM_MODELS
from loadguard.gates import holds
from loadguard.patches.legacy import removed_names
from loadguard.patches.legacy.callers import is_library

_FRAMEWORKS = frozenset({"torch", "transformers", "loadguard", "peft", "accelerate"}) | sys.stdlib_module_names
_ONLY_IN_5 = frozenset({"rope_parameters", "all_tied_weights_keys", "next_sequence_length", "is_first_iteration"})
_TABLE_SIZE = 64  # a larger container is data, not a table of classes


def _is_framework(module: str) -> bool:
    return module.partition(".")[0] in _FRAMEWORKS and not module.startswith("loadguard.reproductions.")


def is_custom(thing: Any) -> bool:
    return not _is_framework(str(thing.__module__))


def own_attribute(cls: type, name: str) -> Any:
    """What the custom classes among `cls` and its bases define under `name`, or None."""
    defined = (vars(base)[name] for base in cls.__mro__ if name in vars(base) and is_custom(base))
    return next((each for each in defined if type(each) is not FunctionType or is_custom(each)), None)


def _nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _nested(constant)


class CustomCode:
    """Everything that a class can reach by name: its bases, layers, config and helpers."""

    def __init__(self, root: type) -> None:
        self.classes: list[Any] = []
        self.library_classes: list[Any] = []
        self.codes: list[CodeType] = []
        self.namespaces: dict[str, dict[str, Any]] = {}
        self.reads: set[str] = set()  # attributes and globals
        self.strings: set[str] = set()  # among them keywords of calls, and what `hasattr` and `getattr` ask for
        self.defines: set[str] = set()  # class attributes and parameters
        self._packages = {base.__module__.partition(".")[0] for base in root.__mro__ if is_custom(base)}
        seen: dict[int, Any] = {}
        pending: list[Any] = [root]
        while pending:
            if id(thing := pending.pop()) not in seen:
                seen[id(thing)] = thing
                pending += self._visit(thing)
        self.words = self.reads | self.strings | self.defines

    def _is_near(self, module: str) -> bool:
        is_script = not getattr(sys.modules.get(module), "__dict__", {}).get("__package__")
        return not _is_framework(module) and (module.partition(".")[0] in self._packages or is_script)

    def _visit(self, thing: Any) -> list[Any]:
        kind = type(thing)
        if issubclass(kind, type):
            return self._visit_class(thing)
        if kind is FunctionType:
            return self._visit_function(thing)
        if kind in (staticmethod, classmethod, MethodType):
            return [thing.__func__]
        if kind is property:
            return [thing.fget, thing.fset]
        if kind in (functools.partial, functools.cached_property):
            return [thing.func]
        if kind in (dict, list, tuple) and len(thing) <= _TABLE_SIZE:
            return [item for item in (thing.values() if kind is dict else thing) if callable(item)]
        return [thing.__wrapped__] if kind is functools._lru_cache_wrapper else []

    def _visit_class(self, cls: type) -> list[Any]:
        if is_library(str(cls.__module__)):
            self.library_classes.append(cls)
        if not is_custom(cls) or not (issubclass(cls, nn.Module) or self._is_near(cls.__module__)):
            return []
        self._packages.add(cls.__module__.partition(".")[0])
        self.classes.append(cls)
        self.defines.update(vars(cls))
        return [*cls.__bases__, *vars(cls).values()]

    def _visit_function(self, function: FunctionType) -> list[Any]:
        found = [vars(function).get("__wrapped__")]
        for cell in function.__closure__ or ():
            try:
                found.append(cell.cell_contents)
            except ValueError:  # not yet assigned
                continue
        namespace = function.__globals__
        module = str(namespace.get("__name__"))
        if not self._is_near(module):
            return [thing for thing in found if type(thing) is FunctionType]  # what a decorator wraps
        self.namespaces[module] = namespace
        names: set[str] = set()
        for code in _nested(function.__code__):
            self.codes.append(code)
            names.update(code.co_names)
            self.defines.update(code.co_varnames[: code.co_argcount + code.co_kwonlyargcount])
            for constant in code.co_consts:
                self.strings.update(c for c in (constant if type(constant) is tuple else [constant]) if type(c) is str)
        self.reads |= names
        found += [namespace.get(name) for name in names]
        near = [thing for thing in found if type(thing) is ModuleType and self._is_near(thing.__name__)]
        return found + [vars(module).get(name) for module in near for name in names]

    def needs(self, *names: str) -> list[str]:
        """Those of `names` that the code reads, and neither defines nor tests for."""
        return [name for name in names if name in self.reads and name not in self.defines and name not in self.strings]

    @property
    def imports(self) -> dict[str, str]:
        """The removed names that its modules were given, each with the last release that had it."""
        modules = {*self.namespaces, *(cls.__module__ for cls in self.classes)}
        return {name: last for module in modules for name, last in removed_names.supplied.get(module, {}).items()}

    @property
    def lost(self) -> list[str]:
        """The methods of models and caches that it needs, and that the running release lacks."""
        methods = [name for name in self.needs(*REMOVED_FROM_MODELS) if not hasattr(transformers.PreTrainedModel, name)]
        return methods + [n for n in self.needs(*REMOVED_FROM_CACHES) if not hasattr(transformers.DynamicCache(), n)]

    @property
    def knows_version_5(self) -> bool:
        return not _ONLY_IN_5.isdisjoint(self.words)

    @functools.cached_property
    def is_outdated(self) -> bool:
        """Whether it needs something that the running release has lost, and so cannot have been written for it."""
        has_list = any(isinstance(vars(cls).get("_tied_weights_keys"), list) for cls in self.classes)
        generating = [cls for cls in self.classes if "prepare_inputs_for_generation" in vars(cls)]
        lacks_mixin = any(
            issubclass(c, transformers.PreTrainedModel) and not hasattr(c, "generate") for c in generating
        )
        signs = (self.lost, self.imports, lacks_mixin, has_list and holds(IS_VERSION_5))
        return any(signs) and not self.knows_version_5
