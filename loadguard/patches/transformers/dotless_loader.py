"""Keep keys without a dot from a development build of 4.50, whose loader splits every key on its last dot."""

from __future__ import annotations

from typing import Any

from loadguard.core.loading import loader_call
from loadguard.core.tensors import like
from loadguard.patches.arguments import Args, Function, Kwargs, named


def load_into_meta_model(wrapped: Function, _: None, args: Args, kwargs: Kwargs) -> Any:
    running = loader_call.current()
    if running is None:
        return wrapped(*args, **kwargs)
    call = named(wrapped, args, kwargs)
    state, prefix = call["state_dict"], call["start_prefix"]
    call["state_dict"] = {key: value for key, value in state.items() if "." in key.removeprefix(prefix)}
    # What is on meta when the load ends is read from the checkpoint then. A buffer is real, so it has to go there.
    model = call["model"]
    for key in state.keys() - call["state_dict"].keys():
        name = key.removeprefix(prefix)
        for held in (model._parameters, model._buffers):
            if held.get(name) is not None and not held[name].is_meta:
                held[name] = like(held[name], held[name].detach().to("meta"))
    return wrapped(**call)
