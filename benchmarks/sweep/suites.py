"""Which models each library has, and how to build them. Nothing is downloaded."""

import copy
import functools
import inspect
import tempfile
from collections.abc import Callable
from typing import NamedTuple

from benchmarks.sweep import shrink

# The first of these that an architecture has is the class that people load, and the one with tied weights.
_HEADS = (
    *("IMAGE_TEXT_TO_TEXT", "VISION_2_SEQ", "SEQ_TO_SEQ_CAUSAL_LM", "SPEECH_SEQ_2_SEQ", "MASKED_LM", "CAUSAL_LM"),
    *("OBJECT_DETECTION", "IMAGE_CLASSIFICATION"),
)


class Suite(NamedTuple):
    library: str
    names: Callable[[], list[str]]
    builder: Callable  # (name, steps) -> a function that builds the model
    sizes: tuple[tuple[Callable, ...], ...]  # steps of shrinking; the first set that builds is used
    is_saved: bool = False  # loaded with from_pretrained, not with the meta recipes


def _transformers_classes(heads):
    from transformers.models.auto import modeling_auto

    classes = dict(modeling_auto.MODEL_MAPPING_NAMES)
    for head in reversed(heads):
        classes |= getattr(modeling_auto, f"MODEL_FOR_{head}_MAPPING_NAMES", {})
    return {name: found if isinstance(found, str) else found[0] for name, found in classes.items()}


def _transformers_names(heads):
    return sorted(_transformers_classes(heads))


def _transformers_builder(heads, name, steps):
    import transformers

    model_class = getattr(transformers, _transformers_classes(heads)[name])
    config = shrink.changed_config(transformers.AutoConfig.for_model(name), steps)
    if heads and steps:
        with tempfile.TemporaryDirectory() as folder:  # raises unless the changed config can be saved and read back
            config.save_pretrained(folder)
            type(config).from_pretrained(folder)
    return lambda: model_class(copy.deepcopy(config))


def _transformers_suite(heads, *rest):
    names, builder = (functools.partial(function, heads) for function in (_transformers_names, _transformers_builder))
    return Suite("transformers", names, builder, *rest)


def _diffusers_names():
    from diffusers import ModelMixin, models

    classes = {name: getattr(models, name) for name in models.__all__}
    return sorted(name for name, cls in classes.items() if inspect.isclass(cls) and ModelMixin in cls.__mro__[1:])


def _diffusers_builder(name, steps):
    from diffusers import models

    model_class = getattr(models, name)
    defaults = {key: parameter.default for key, parameter in inspect.signature(model_class.__init__).parameters.items()}
    return functools.partial(model_class, **shrink.combined(defaults, steps))


def _timm_names():
    """The first model that each of timm's modules defines, which is usually its smallest."""
    import timm

    def line_of(name):
        return inspect.unwrap(timm.models.model_entrypoint(name)).__code__.co_firstlineno

    families = (timm.list_models(module=module) for module in timm.list_modules())
    return sorted(min(family, key=line_of) for family in families if family)


def _timm_builder(name, steps):
    import timm

    return functools.partial(timm.create_model, name)


def _open_clip_names():
    """One model for each combination of towers and of the options that its config sets."""
    import open_clip

    families = {}
    for name in open_clip.list_models():
        config = open_clip.get_model_config(name)
        towers = {key: frozenset(value) for key, value in config.items() if isinstance(value, dict)}
        timm_family = config.get("vision_cfg", {}).get("timm_model_name", "").partition("_")[0]
        families.setdefault((timm_family, frozenset(towers), towers.get("text_cfg")), name)
    return sorted(families.values())


def _open_clip_builder(name, steps):
    import open_clip
    import torch

    # create_model ends by moving the model to `device`.
    return lambda: open_clip.create_model(name, device=torch.empty(0).device)


_UNCHANGED = ((),)
_FULL_WIDTH = ((shrink.shallow,), *_UNCHANGED)
_SMALL = (
    (shrink.shallow, shrink.narrow),
    (shrink.shallow, shrink.narrow, shrink.one_head),
    (shrink.narrow,),
    *_FULL_WIDTH,
)

SUITES = {
    "transformers": _transformers_suite((), _FULL_WIDTH),
    "transformers-saved": _transformers_suite(_HEADS, _SMALL, True),
    "diffusers": Suite("diffusers", _diffusers_names, _diffusers_builder, _FULL_WIDTH),
    "diffusers-saved": Suite("diffusers", _diffusers_names, _diffusers_builder, _SMALL, True),
    "timm": Suite("timm", _timm_names, _timm_builder, _UNCHANGED),
    "open_clip": Suite("open_clip", _open_clip_names, _open_clip_builder, _UNCHANGED),
}
