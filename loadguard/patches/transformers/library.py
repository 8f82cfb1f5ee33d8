"""What several patches need to know of transformers."""

from __future__ import annotations

import sys
from typing import Any

from torch import nn

from loadguard.core.model.slots import modules


def modeling_utils() -> Any:
    return sys.modules["transformers.modeling_utils"]


def model_base() -> Any:
    """`PreTrainedModel`, for `isinstance`. Until transformers' models are imported, nothing is one."""
    return getattr(sys.modules.get("transformers.modeling_utils"), "PreTrainedModel", ())


def submodels(model: nn.Module) -> list[tuple[str, Any]]:
    """(prefix, model) for every PreTrainedModel in `model`, outermost first."""
    base = model_base()
    return [(prefix, module) for prefix, module in modules(model) if isinstance(module, base)]


def is_custom(model: nn.Module) -> bool:
    return not type(model).__module__.startswith("transformers.")


def awaits_broadcast() -> bool:
    """Whether this is an FSDP rank that gets its weights from rank 0."""
    return bool(modeling_utils().is_fsdp_enabled() and not modeling_utils().is_local_dist_rank_0())


def levels(model: nn.Module) -> list[tuple[str, str]]:
    """The levels that a checkpoint may have or lack, by what each model and the library declare."""
    found = []
    conversions = getattr(sys.modules.get("transformers.conversion_mapping"), "get_checkpoint_conversion_mapping", None)
    for prefix, submodel in submodels(model):
        segments = [submodel.base_model_prefix]
        if len(submodel._modules) == 1 and not submodel._parameters:
            segments += submodel._modules
        if conversions is not None:
            for name in (*(base.__name__ for base in type(submodel).__mro__), submodel.config.model_type):
                changes = [change for change in conversions(name) or () if getattr(change, "model_prefix", None) == ""]
                segments += [change.prefix_to_remove for change in changes]
        found += [(prefix.rstrip("."), segment) for segment in segments if segment]
    return found


def files_of(call: dict[str, Any]) -> list[str]:
    """The checkpoint files among the arguments of any version's `_load_pretrained_model`."""
    files = call.get("checkpoint_files") or call.get("resolved_archive_file") or []
    return [str(file) for file in files] if isinstance(files, (list, tuple)) else [str(files)]


def read_file(file: str, call: dict[str, Any], **options: Any) -> Any:
    """Read a checkpoint file as this load does, so that nothing is unpickled that it would not unpickle."""
    if "weights_only" in call:
        options["weights_only"] = call["weights_only"]
    return modeling_utils().load_state_dict(file, **options)
