"""The wrappers that notice custom classes. Nothing else of this folder is imported until one appears."""

from __future__ import annotations

import importlib.util
import inspect
import sys
from typing import Any

from loadguard.patches.arguments import Args, Function, Kwargs
from loadguard.patches.legacy.callers import is_library


def construct(wrapped: Function, model: Any, args: Args, kwargs: Kwargs) -> Any:
    if not is_library(type(model).__module__):
        from loadguard.patches.legacy import models

        models.serve(type(model))
        models.log_supplied(model, args[0] if args else kwargs.get("config"))
    return wrapped(*args, **kwargs)


def begin_loading(wrapped: Function, cls: type, args: Args, kwargs: Kwargs) -> Any:
    """A constructor may read its config before it calls the base class."""
    _serve(cls)
    return wrapped(*args, **kwargs)


def set_state(model: Any, state: Any) -> None:
    """An unpickled model may be the first of its class."""
    _serve(type(model))
    super(sys.modules["transformers.modeling_utils"].PreTrainedModel, model).__setstate__(state)


def configure(wrapped: Function, config: Any, args: Args, kwargs: Kwargs) -> Any:
    result = wrapped(*args, **kwargs)
    if _is_custom_config(type(config)):
        from loadguard.patches.legacy import configs

        configs.complete(config, kwargs)
    return result


def define_config(wrapped: Function, cls: type, args: Args, kwargs: Kwargs) -> Any:
    """A subclass without a constructor is given one, which passes over the one that it should inherit."""
    inherits = "__init__" not in vars(cls) and _is_custom_config(cls)
    result = wrapped(*args, **kwargs)
    if inherits:
        from loadguard.patches.legacy import configs

        configs.inherit_constructor(cls)
    return result


def read_config(wrapped: Function, cls: type, args: Args, kwargs: Kwargs) -> Any:
    if not _is_custom_config(cls):
        return wrapped(*args, **kwargs)
    from loadguard.patches.legacy import configs

    saved, unused = wrapped(*args, **kwargs)
    return configs.with_omitted_settings(cls, saved), unused


def check_model_inputs(wrapped: Function, _: None, args: Args, kwargs: Kwargs) -> Any:
    """The library keeps the name for one half of what this decorator did."""
    if args and "capture_outputs" in getattr(inspect.unwrap(args[0]), "__globals__", ()):
        return wrapped(*args, **kwargs)
    from loadguard.patches.legacy import helpers

    return helpers.check_model_inputs(*args, **kwargs)


def get_imports(wrapped: Function, _: None, args: Args, kwargs: Kwargs) -> Any:
    """Later releases also demand the packages that remote code imports inside a function that may never run."""
    packages = wrapped(*args, **kwargs)
    absent = {name for name in packages if name not in sys.modules and importlib.util.find_spec(name) is None}
    if not absent:
        return packages
    from loadguard.patches.legacy import lazy_imports

    optional = absent - lazy_imports.imported_on_loading(args[0] if args else kwargs["filename"])
    return [name for name in packages if name not in optional]


def _is_custom_config(cls: type) -> bool:
    """Configs are also used where there is no torch, and so no model."""
    return not is_library(cls.__module__) and "torch" in sys.modules


def _serve(cls: type) -> None:
    if not is_library(cls.__module__):
        from loadguard.patches.legacy import models

        models.serve(cls)
