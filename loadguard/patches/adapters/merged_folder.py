"""A folder may hold an adapter beside its base, or beside the weights that it was merged into. Only the values tell."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any

from torch import nn

from loadguard.core.loading import loader_call
from loadguard.core.saved_tensors import SavedTensors
from loadguard.core.tensors import plain_torch
from loadguard.refusal import refuse
from loadguard.report import Finding

_LAYERS_COMPARED = 8
_CERTAIN = 6  # standard deviations


def refuse_if_merged(model: nn.Module, name: str, folder: Any) -> None:
    loaded_from = getattr(vars(model).get("config"), "_name_or_path", None)
    is_local = all(isinstance(path, (str, os.PathLike)) and os.path.isdir(path) for path in (folder, loaded_from))
    config = vars(model).get("peft_config", {}).get(name)
    if not (is_local and os.path.samefile(folder, str(loaded_from))) or config is None:
        return
    if config.peft_type != "LORA" or config.init_lora_weights not in (True, False, "gaussian"):
        return
    layers = {f"{path}.weight": layer for path, layer in model.named_modules() if _is_comparable(layer, name)}
    if _holds_adapter(dict(list(layers.items())[:_LAYERS_COMPARED]), name, str(config.base_model_name_or_path), folder):
        cause = "the weights in this folder have the adapter merged into them, and it would be applied a second time"
        remedy = "Move adapter_config.json and adapter_model.* out of the folder."
        refuse([Finding("mismatch", "adapter_config.json", cause, remedy, loader_call.where(model, folder))])


def _is_comparable(layer: Any, name: str) -> bool:
    if name not in layer._modules.get("lora_A", ()):
        return False
    weight: Any = getattr(layer.get_base_layer(), "weight", None)
    return type(weight) is nn.Parameter and weight.dim() == 2 and not weight.is_meta and weight.element_size() > 1


def _holds_adapter(layers: dict[str, Any], name: str, base: str, folder: Any) -> bool:
    """Whether the weights, less their base where that is at hand, contain the adapter's update about once."""
    saved = SavedTensors()
    if os.path.isdir(base) and not os.path.samefile(base, folder):
        saved.files = dict.fromkeys(map(str, Path(base).glob("model*.safetensors")))
    originals = saved.values(layers)
    product = norm = variance = 0.0
    with plain_torch():
        for key, layer in layers.items():
            weight, update = layer.get_base_layer().weight.float(), layer.get_delta_weight(name).float()
            if key in originals and originals[key].shape == weight.shape:
                weight = weight - originals[key].to(weight)
            if weight.shape == update.shape:
                size = float(update.square().sum())
                product, norm = product + float((weight * update).sum()), norm + size
                variance += size * float((weight - update).square().mean())
    return norm > 0 and 0.5 < product / norm < 1.5 and product > _CERTAIN * variance**0.5
