"""The first sight of a custom model class: find what its code needs, and supply that."""

from __future__ import annotations

import functools
import inspect
import weakref
from typing import Any

from transformers import PreTrainedModel

from loadguard.catalogue.behaviours import IS_VERSION_5
from loadguard.catalogue.legacy import REMOVED_FROM_MODELS
from loadguard.core.loading import loader_call
from loadguard.gates import holds, is_on
from loadguard.patches.legacy import additions, attributes, caches, calls, model_methods
from loadguard.patches.legacy.custom_code import CustomCode, own_attribute
from loadguard.report import Finding
from loadguard.wrapping import parameter_names

_served: weakref.WeakSet[type] = weakref.WeakSet()
_unlogged: weakref.WeakKeyDictionary[type, tuple[list[str], list[str]]] = weakref.WeakKeyDictionary()
_logged_with_another: weakref.WeakSet[type] = weakref.WeakSet()


def serve(cls: type) -> None:
    if cls not in _served:
        with additions.lock:
            if cls not in _served:
                _serve(cls, CustomCode(cls))
                _served.add(cls)


def _serve(cls: type, code: CustomCode) -> None:
    names, fields = [*code.imports, *code.lost], []
    if code.is_outdated:
        attributes.OUTDATED.add(code.codes)
    for name in code.reads.intersection(REMOVED_FROM_MODELS):
        attributes.restore(PreTrainedModel, name, getattr(model_methods, name))
    calls.serve(code)
    _declare_attention(cls)
    if holds(IS_VERSION_5):
        from loadguard.patches.legacy import configs

        configs.serve(code)
        _list_patterns(cls)
        fields = [] if code.knows_version_5 else code.needs(*configs.DEFAULTS, "rope_theta")
    if is_on("legacy-generate"):
        from loadguard.patches.legacy import generation

        names += ["generate"] * generation.serve(cls, code)
    caches.serve(code, "generate" in names)
    if cls not in _logged_with_another:
        _unlogged[cls] = names, fields
        _logged_with_another.update(code.classes)


def _declare_attention(cls: Any) -> None:
    """These were once read from the class, where a property counts as true. Now the half-built model is asked."""
    if not hasattr(PreTrainedModel, "_supports_flash_attn"):
        return
    if own_attribute(cls, "_supports_flash_attn_2") and own_attribute(cls, "_supports_flash_attn") is None:
        cls._supports_flash_attn = True
    check = own_attribute(cls, "_check_and_adjust_attn_implementation")
    if (
        inspect.isfunction(check)
        and not inspect.getfullargspec(check).varkw
        and "allow_all_kernels" not in parameter_names(check)
    ):
        cls._check_and_adjust_attn_implementation = lambda *a, allow_all_kernels=False, **k: check(*a, **k)
    declared = inspect.getattr_static(cls, "_supports_sdpa")
    if isinstance(declared, property):
        cls._supports_sdpa = declared.getter(functools.partial(_true_until_built, declared))


def _list_patterns(cls: type) -> None:
    """Version 5 makes a set of these, and so takes one pattern for its letters."""
    for name in ("_keys_to_ignore_on_load_unexpected", "_keys_to_ignore_on_load_missing"):
        if isinstance(pattern := getattr(cls, name), str):
            setattr(cls, name, [pattern])


def _true_until_built(declared: property, model: Any) -> Any:
    try:
        return declared.__get__(model)
    except AttributeError:
        if model._modules:
            raise
        return True


def log_supplied(model: Any, config: Any) -> None:
    """Once for each class, with the classes that it is made of."""
    names, fields = _unlogged.pop(type(model), ([], []))
    names += [name for name in fields if not hasattr(config, name)]
    cause = "supplied as in the transformers release that the code was written for"
    loader_call.log(model, [Finding("supplied", name, cause) for name in dict.fromkeys(names)])
