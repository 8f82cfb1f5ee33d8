"""The weights of an adapter's base that no checkpoint filled. The next load would draw others, so they are saved too.

peft loads such keys into the base, as it does for the embeddings that it saves.
"""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn

from loadguard.core.loading.account import account_of
from loadguard.core.model.slots import all_modules, modules, slots
from loadguard.core.tensors import storage_of
from loadguard.report import Finding

_NOT_IN_KEYS = re.compile(r"\b(?:_fsdp_wrapped_module|_checkpoint_wrapped_module)\.")
_ADAPTED = re.compile(r"\b(?:original_module|token_adapter|base_layer)\.")
_REMEDY = "Save the base model and load it again before you add the adapter, or name the layer in modules_to_save."


def _plain(name: str) -> str:
    return _ADAPTED.sub("", _NOT_IN_KEYS.sub("", name))


class DrawnLayers:
    def __init__(self, model: nn.Module) -> None:
        self.model = model
        loaded = (module for module in all_modules(model) if hasattr(type(module), "from_pretrained"))
        drawn = {id(module): account.drawn for module in loaded if (account := account_of(module)) and account.drawn}
        walk = modules(model) if drawn else ()
        self.names = {_plain(prefix + name) for prefix, module in walk for name in drawn.get(id(module), ())}

    def add_to(self, adapter: dict[str, Any], whole: Mapping[str, Any], *, is_converted: bool) -> list[Finding]:
        """Add them to the adapter's state from the `whole` model's, and return those that peft could not load back."""
        held = {_NOT_IN_KEYS.sub("", slot.name): slot for slot in slots(self.model, attributes=False)}
        merged = tuple(_plain(prefix) for prefix, layer in modules(self.model) if vars(layer).get("merged_adapters"))
        saved, findings = set(map(_plain, adapter)), []
        for name in dict.fromkeys([*held, *whole]):
            if (plain := _plain(name)) not in self.names or plain in saved:
                continue
            value = whole[name] if name in whole else held[name].tensor.detach()
            if is_converted:
                obstacle = "converting the adapter would drop it"
            elif plain.startswith(merged):
                obstacle = "an adapter is merged into it"
            elif not _is_ordinary(value, held[name].tensor if name in held else value, is_gathered=name in whole):
                obstacle = "it is quantized or sharded"
            else:
                layer = _ADAPTED.split(name)[0]  # only this adapter's wrappers are there when it is loaded
                adapter[name if any(key.startswith(layer) for key in saved) else plain] = value
                continue
            cause = f"drawn afresh when the base was loaded, and cannot be saved with the adapter: {obstacle}"
            findings.append(Finding("drawn", plain, cause, _REMEDY, type(self.model).__name__))
        return findings


def _is_ordinary(value: Tensor, parameter: Tensor, *, is_gathered: bool) -> bool:
    is_shard = not is_gathered and hasattr(parameter, "_fsdp_flattened")
    is_quantized = hasattr(parameter, "quant_state") or not value.is_floating_point()
    return storage_of(value) is not None and not (is_shard or is_quantized)
