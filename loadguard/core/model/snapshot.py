"""The structure of a model at one moment, to go back to. Values that are written in place are not kept."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Iterable
from typing import Any

from torch import nn

from loadguard.core.model.slots import all_modules
from loadguard.core.tensors import plain_torch

_CONTAINERS = frozenset({dict, OrderedDict, list, set})
_OFFLOAD_HOOKS = ("_hf_hook", "_diffusers_hook")
# Holding the data that a load replaces could double the memory of a large model.
_MAX_KEPT_BYTES = 1 << 30


class Snapshot:
    def __init__(self, models: Iterable[nn.Module], others: Iterable[Any] = ()) -> None:
        modules = list({id(module): module for model in models for module in all_modules(model)}.values())
        hooks = [hook for module in modules for name in _OFFLOAD_HOOKS if (hook := vars(module).get(name))]
        self.attributes = [(vars(each), dict(vars(each))) for each in (*modules, *hooks, *others)]
        held = (value for _, saved in self.attributes for value in saved.values() if type(value) in _CONTAINERS)
        self.containers = [(value, value.copy() if value else ()) for value in held]
        with plain_torch():
            weights = [w for module in modules for w in module._parameters.values() if w is not None]
            self.trainable = [(weight, weight.requires_grad) for weight in weights]
            plain = [weight for weight in weights if type(weight) is nn.Parameter and weight.is_cpu]
            self.keeps_data = len(plain) == len(weights) and sum(w.nbytes for w in plain) <= _MAX_KEPT_BYTES
            self.data = [(weight, weight.data) for weight in plain] if self.keeps_data else []

    def restore(self) -> None:
        for current, saved in (*self.attributes, *self.containers):
            _put_back(current, saved)
        with plain_torch():
            for weight, data in self.data:
                weight.data = data
            for weight, was_trainable in self.trainable:
                if weight.requires_grad != was_trainable:
                    weight.requires_grad_(was_trainable)


def _put_back(current: Any, saved: Any) -> None:
    """What has not changed is never absent: another thread may be running the model."""
    if type(current) is list:
        current[:] = saved
        return
    for key in [key for key in current if key not in saved]:
        (current.remove if type(current) is set else current.pop)(key)
    current.update(saved)
    if type(current) is not set and list(current) != list(saved):
        current.clear()
        current.update(saved)
