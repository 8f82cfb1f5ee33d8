"""Which of the weights that a checkpoint lacks are a model's body, and which a new head for fine-tuning."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection

from torch import nn

from loadguard.core.model.slots import PARAMETER, slots

_LARGEST_HEAD = 6  # in tensors: two layers and a norm


def body_among(model: nn.Module, missing: Collection[str]) -> set[str]:
    if not (lacking := set(missing)):
        return set()
    weights = [slot for slot in slots(model, attributes=False) if slot.kind == PARAMETER]
    candidates = {slot.name for slot in weights if slot.name in lacking and "pooler" not in slot.name}
    # Only the libraries' models have these, and a property of that name on another might do anything.
    prefix = vars(model).get("base_model_prefix", getattr(type(model), "base_model_prefix", None))
    if isinstance(prefix, str) and prefix in model._modules:
        head = output_embeddings(model) if is_of_saved_class(model) else None
        own_head = {slot.name for slot in weights if slot.module is head}
        return {name for name in candidates if name.startswith(f"{prefix}.") or name in own_head}
    if is_of_saved_class(model):
        return candidates
    # A head is small, has no table of embeddings, and comes after all that was saved.
    children = [slot.name.partition(".")[0] for slot in weights]
    sizes = Counter(children)
    last_saved = max((at for at, slot in enumerate(weights) if slot.name not in lacking), default=len(weights))
    inner = {*children[: last_saved + 1]}
    inner |= {child for child, slot in zip(children, weights, strict=True) if isinstance(slot.module, nn.Embedding)}
    return {name for name in candidates if (child := name.partition(".")[0]) in inner or sizes[child] > _LARGEST_HEAD}


def output_embeddings(model: nn.Module) -> nn.Module | None:
    try:
        return model.get_output_embeddings()
    except (AttributeError, NotImplementedError):  # each class has an override of its own
        return None


def is_of_saved_class(model: nn.Module) -> bool:
    """Whether its config says that this very class wrote the checkpoint."""
    settings = vars(model).get("_internal_dict") or getattr(vars(model).get("config"), "__dict__", {})
    saved = settings.get("architectures") or [settings.get("_class_name")] if isinstance(settings, dict) else []
    return isinstance(saved, list) and type(model).__name__ in saved and hasattr(type(model), "save_pretrained")
