"""The one wrapper of the function through which transformers makes a config of a saved one."""

from __future__ import annotations

from typing import Any

from loadguard.catalogue.behaviours import IS_VERSION_5
from loadguard.gates import holds
from loadguard.patches.arguments import Args, Function, Kwargs
from loadguard.patches.transformers import settings_on_4, settings_on_5
from loadguard.report import log_repairs


def from_dict(wrapped: Function, cls: type, args: Args, kwargs: Kwargs) -> Any:
    saved = args[0] if args else kwargs.get("config_dict")
    if not isinstance(saved, dict):
        return wrapped(*args, **kwargs)
    options = {key: value for key, value in kwargs.items() if key != "config_dict"}
    if not holds(IS_VERSION_5):
        if settings_on_4.is_from_version_5(saved):
            saved, repairs = settings_on_4.translated(cls, saved, cls.__name__)
            log_repairs(repairs)
        return wrapped(saved, **options)
    result = wrapped(saved, **options)
    if str(saved.get("transformers_version")).startswith("4.") and not any("rope" in key for key in options):
        log_repairs(
            settings_on_5.restore_theta(result[0] if isinstance(result, tuple) else result, saved, cls.__name__)
        )
    return result
