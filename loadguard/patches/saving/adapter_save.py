"""An adapter is saved with everything that it takes to get the model back, or not at all."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Iterable, Iterator
from contextvars import ContextVar
from typing import Any

from loadguard.core.saving.values import MissingValues, has_partitions, may_lack_values, refuse_to_save
from loadguard.gates import is_on
from loadguard.patches.arguments import Args, Function, Kwargs, named
from loadguard.patches.saving.drawn_layers import DrawnLayers
from loadguard.refusal import refuse
from loadguard.report import Finding


class _Save:
    def __init__(self, model: Any, arguments: Kwargs) -> None:
        self.model = model
        self.is_converted = any(value for name, value in arguments.items() if name.endswith(_CONVERSIONS))
        self.ready: dict[str, dict[str, Any]] = {}  # by adapter


_CONVERSIONS = ("_for_weight_conversion", "convert_pissa_to_lora")
_saving: ContextVar[_Save | None] = ContextVar("loadguard.adapter", default=None)


@contextlib.contextmanager
def checked(model: Any, arguments: Kwargs, adapters: Iterable[str]) -> Iterator[None]:
    """The state of `adapters` is taken now, so that a refusal comes before any file. The library gets it later."""
    given = arguments.get("state_dict")
    is_dummy = given is not None and not given and has_partitions(model)  # Trainer's, beside a ZeRO-3 checkpoint
    if is_dummy or not (is_on("adapter-save") and arguments.get("is_main_process", True)):
        yield
        return
    token = _saving.set(save := _Save(model, arguments))
    try:
        options = {name: arguments[name] for name in ("state_dict", "save_embedding_layers") if name in arguments}
        get_state = sys.modules["peft.utils.save_and_load"].get_peft_model_state_dict
        save.ready = {adapter: get_state(model, adapter_name=adapter, **options) for adapter in adapters}
        yield
    finally:
        _saving.reset(token)


def adapter_state(wrapped: Function, _: None, args: Args, kwargs: Kwargs) -> Any:
    """`get_peft_model_state_dict`, as a save calls it."""
    save, call = _saving.get(), named(wrapped, args, kwargs)
    if save is None or id(call.get("model")) != id(save.model):
        return wrapped(*args, **kwargs)
    if (adapter := call.get("adapter_name", "default")) in save.ready:
        return save.ready.pop(adapter)
    token = _saving.set(None)  # the model's own `state_dict` may call it too
    try:
        if (drawn := DrawnLayers(save.model)).names and call.get("state_dict") is None:
            call["state_dict"] = save.model.state_dict()
        state = wrapped(**call)
    finally:
        _saving.reset(token)
    if not state:
        cause = "the adapter has no tensor in the state dict, so its file would be empty"
        remedy = "Save from the model's whole state dict: peft picks out the adapter itself."
        refuse([Finding("empty adapter", adapter, cause, remedy, type(save.model).__name__)])
    elif drawn.names:
        refuse(drawn.add_to(state, call["state_dict"], is_converted=save.is_converted))
    if may_lack_values(save.model, state):
        missing = MissingValues(save.model, state)
        refuse_to_save(missing.findings)
        missing.fetch_into(state)
    return state
