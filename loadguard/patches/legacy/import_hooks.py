"""Hearing of each import from transformers that is about to fail. Imports no torch, and no table until one does."""

from __future__ import annotations

import functools
import importlib
import sys
from importlib.machinery import ModuleSpec
from types import FrameType, ModuleType
from typing import Any

from loadguard.patches.legacy import callers

_ABSENT: Any = object()


def _supplied(module: str, name: str, frame: FrameType) -> Any:
    if name.startswith("__") or not callers.is_library(module) or not callers.is_by_syntax(frame):
        return _ABSENT
    if callers.is_library(callers.module_of(frame)):
        return _ABSENT
    from loadguard.patches.legacy import removed_names

    if removed_names.last_release(module, name) and callers.needs_import(frame):
        return removed_names.supply(module, name, frame)
    if name.islower() and removed_names.is_removed_module(f"{module}.{name}") and callers.needs_import(frame):
        return _stand_in(f"{module}.{name}")
    return _ABSENT


def _module_getattr(module: str, own: Any, name: str) -> Any:
    try:
        if own is not None:
            return own(name)
        raise AttributeError(f"module {module!r} has no attribute {name!r}")
    except AttributeError:
        if name == "__path__" or (value := _supplied(module, name, sys._getframe(1))) is _ABSENT:
            raise
    return value


def _stand_in(name: str) -> ModuleType:
    module = ModuleType(name)
    module.__path__ = []
    vars(module)["__getattr__"] = functools.partial(_module_getattr, name, functools.partial(_unregister, name))
    return module


def _unregister(module: str, attribute: str) -> None:
    """Once its importer holds a stand-in, take it out of sight, so that a later `try: import` fails as it should."""
    name = module
    while not attribute.startswith("__") and name in sys.modules and not vars(sys.modules[name]).get("__file__"):
        del sys.modules[name]
        name, _, child = name.rpartition(".")
        getattr(sys.modules.get(name), "__dict__", {}).pop(child, None)
    raise AttributeError(f"module {module!r} has no attribute {attribute!r}")


class ImportHooks:
    """A `__getattr__` on each module of transformers, and the last finder on `sys.meta_path`."""

    def __init__(self) -> None:
        self.is_on = True
        self.lazy: Any = importlib.import_module("transformers.utils.import_utils")._LazyModule
        self.lazy_getattr = lazy_getattr = self.lazy.__getattr__

        @functools.wraps(lazy_getattr)
        def __getattr__(module: ModuleType, name: str) -> Any:
            try:
                return lazy_getattr(module, name)
            except AttributeError:
                if not self.is_on or (value := _supplied(module.__name__, name, sys._getframe(1))) is _ABSENT:
                    raise
            return value

        def __setattr__(module: ModuleType, name: str, value: Any) -> None:
            """The import system hands each new module to its package."""
            ModuleType.__setattr__(module, name, value)
            if type(value) is ModuleType and callers.is_library(value.__name__):
                self._hook(value)
                for child in list(vars(value).values()) if "__path__" in vars(value) else ():
                    self._hook(child)

        self.lazy.__getattr__, self.lazy.__setattr__ = __getattr__, __setattr__
        self.handle = __getattr__
        for module in _library_modules():
            self._hook(module)
        sys.meta_path.append(self)
        self._await_backbones()

    def _await_backbones(self) -> None:
        """The one module with removed names that neither `import transformers` nor a lazy package brings in."""
        import wrapt

        if "transformers.utils.backbone_utils" not in sys.modules:
            wrapt.register_post_import_hook(self._hook, "transformers.utils.backbone_utils")

    def _hook(self, module: Any) -> None:
        if self.is_on and type(module) is ModuleType and callers.is_library(module.__name__):
            own = vars(module).get("__getattr__")
            if getattr(own, "func", None) is not _module_getattr:
                vars(module)["__getattr__"] = functools.partial(_module_getattr, module.__name__, own)

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if not callers.is_library(name):
            return None
        frame = callers.reader(sys._getframe(1))
        if callers.instruction(frame) != "IMPORT_NAME" or callers.is_library(callers.module_of(frame)):
            return None
        from loadguard.patches.legacy import removed_names

        if removed_names.is_removed_module(name) and callers.needs_import(frame):
            return ModuleSpec(name, self, is_package=True)  # type: ignore[arg-type]
        return None

    def create_module(self, spec: ModuleSpec) -> ModuleType:
        return _stand_in(spec.name)

    def exec_module(self, module: ModuleType) -> None:
        pass

    def is_in_place(self) -> bool:
        return self in sys.meta_path

    def remove(self) -> None:
        self.is_on = False
        if self in sys.meta_path:
            sys.meta_path.remove(self)
        if self.lazy.__getattr__ is self.handle:
            self.lazy.__getattr__ = self.lazy_getattr
        del self.lazy.__setattr__
        for module in _library_modules():
            hook: Any = vars(module).get("__getattr__")
            if getattr(hook, "func", None) is _module_getattr:
                del vars(module)["__getattr__"]
                if hook.args[1] is not None:
                    vars(module)["__getattr__"] = hook.args[1]


def _library_modules() -> list[ModuleType]:
    return [m for name, m in list(sys.modules.items()) if name.startswith("transformers.") and type(m) is ModuleType]
