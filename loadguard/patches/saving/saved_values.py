"""A model is saved with the value of every tensor, or not at all."""

from __future__ import annotations

import contextlib
from collections.abc import Collection, Iterator
from typing import Any

from torch import nn

from loadguard.core.per_thread import attribute_on
from loadguard.core.saving.values import MissingValues, may_lack_values
from loadguard.report import Finding


def ignored_on_save(model: nn.Module) -> Collection[str]:
    return getattr(model, "_keys_to_ignore_on_save", None) or ()


def findings_of(model: nn.Module) -> list[Finding]:
    if getattr(model, "_hf_peft_config_loaded", False) and hasattr(model, "get_adapter_state_dict"):
        return []  # transformers saves the adapter alone
    return MissingValues(model, model.state_dict(), ignored_on_save(model)).findings if may_lack_values(model) else []


@contextlib.contextmanager
def as_state_dict(model: nn.Module, state: dict[str, Any]) -> Iterator[None]:
    """Hand the library the state dict that was checked. Making another would run the model's hooks twice."""
    own, waiting = model.state_dict, [state]

    def state_dict(*args: Any, **kwargs: Any) -> Any:
        return waiting.pop() if waiting and not (args or kwargs) else own(*args, **kwargs)

    with attribute_on(model, "state_dict", state_dict):
        yield
