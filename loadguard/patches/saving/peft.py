"""The one wrapper of peft's `save_pretrained`."""

from __future__ import annotations

from typing import Any

from loadguard.patches.arguments import Args, Function, Kwargs, named
from loadguard.patches.saving import adapter_save, atomic_save, call


def save_pretrained(wrapped: Function, model: Any, args: Args, kwargs: Kwargs) -> Any:
    arguments = named(wrapped, args, kwargs)
    if not arguments.get("is_main_process", True) or not call.is_valid(arguments, args, kwargs):
        return wrapped(*args, **kwargs)
    wrapped = call.by_name(wrapped, args)
    if atomic_save.has_nothing_to_save(arguments):
        return atomic_save.save(wrapped, model, arguments, is_kept=False)
    selected = arguments.get("selected_adapters")
    adapters = list(model.peft_config if selected is None else selected)
    with adapter_save.checked(model, arguments, adapters if set(adapters) <= set(model.peft_config) else ()):
        return atomic_save.save(wrapped, model, arguments, subfolders=model.peft_config, updated=["README.md"])
