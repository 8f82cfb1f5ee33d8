"""Trainer and `load_sharded_checkpoint` fill a finished model, past all that `from_pretrained` does to the keys."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from torch import nn

from loadguard.core.loading import loader_call
from loadguard.core.loading.loader_repair import fits
from loadguard.patches.arguments import Args, Function, Kwargs, named
from loadguard.patches.torch import file_load
from loadguard.patches.transformers import conversions
from loadguard.report import Finding


def load_from_checkpoint(wrapped: Function, trainer: Any, args: Args, kwargs: Kwargs) -> Any:
    call = named(wrapped, args, kwargs)
    model = trainer.model if call.get("model") is None else call["model"]
    if trainer.is_fsdp_enabled or trainer.is_deepspeed_enabled or hasattr(model, "peft_config"):
        return wrapped(*args, **kwargs)  # these have loaders of their own
    with file_load.accounted(model, call.get("resume_from_checkpoint") or trainer.state.best_model_checkpoint):
        return wrapped(*args, **kwargs)


def load_sharded_checkpoint(wrapped: Function, _: None, args: Args, kwargs: Kwargs) -> Any:
    call = named(wrapped, args, kwargs)
    model = call["model"]
    with file_load.accounted(model, call["folder"]) as load:
        if (table := conversions.of(model)) is None or not table.converters:
            result = wrapped(*args, **kwargs)
        else:
            parts = _Parts(model, table)
            load.hold_back = parts.hold_back
            result = wrapped(*args, **kwargs)
            load.hold_back = None
            parts.deliver()
    # The library has worked these out from the index alone.
    is_same = load.missing is None or (set(result.missing_keys), set(result.unexpected_keys)) == (
        load.missing,
        set(load.unused),
    )
    return result if is_same else type(result)(sorted(load.missing or ()), list(load.unused))


class _Parts:
    """The keys that are fused into one tensor may lie in different shards."""

    def __init__(self, model: nn.Module, table: conversions.Conversions) -> None:
        self.model, self.table, self.tensors = model, table, model.state_dict()
        self.held: dict[str, Any] = {}
        self.is_converted = False  # the checkpoint is in the library's saved form, and not the model's own

    def hold_back(self, state: Mapping[str, Any]) -> Mapping[str, Any]:
        self.is_converted |= any(self.table.changes(key) and not self._fits(key, state[key]) for key in state)
        self.held.update((key, value) for key, value in state.items() if self.table.computes(key))
        return {key: value for key, value in state.items() if key not in self.held}

    def _fits(self, name: str, value: Any) -> bool:
        return name in self.tensors and fits(value, self.tensors[name])

    def deliver(self) -> None:
        """One tensor at a time, so that the experts are never all in memory twice."""
        routes = self.table.routes(self.held, self.tensors) if self.is_converted else {}
        repairs = []
        for keys, values in self.table.computed(routes, self.held):
            if all(self._fits(name, value) for name, value in values.items()):
                self.model.load_state_dict(values, strict=False)
                repairs += [Finding("restored", name, "converted as from_pretrained does") for name in values]
                for key in keys:
                    del self.held[key]
        if self.held:
            self.model.load_state_dict(self.held, strict=False)
        loader_call.log(self.model, repairs)
