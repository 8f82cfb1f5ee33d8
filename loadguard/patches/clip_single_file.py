"""Let `from_single_file` build a text encoder that no longer has the `text_model` level it reaches through."""

from __future__ import annotations

import types
from typing import Any

from loadguard.patches._calls import Args, Function, Kwargs, named


def create_clip_model(wrapped: Function, _: None, args: Args, kwargs: Kwargs) -> Any:
    call = named(wrapped, args, kwargs)
    model_class = call.pop("cls")
    flat = []

    def build(config: Any) -> Any:
        model = model_class(config)
        if not hasattr(model, "text_model"):
            vars(model)["text_model"] = types.SimpleNamespace(**model._modules)
            flat.append(model)
        return model

    vars(build)["config_class"] = model_class.config_class
    try:
        return wrapped(build, **call)
    finally:
        for model in flat:
            del vars(model)["text_model"]
