"""The one wrapper each of diffusers' `save_pretrained`, for a model and for a pipeline."""

from __future__ import annotations

from typing import Any

from torch import nn

from loadguard.core.saving import sharing
from loadguard.core.saving.values import MissingValues, may_lack_values, refuse_to_save
from loadguard.gates import is_on
from loadguard.patches.arguments import Args, Function, Kwargs, named
from loadguard.patches.saving import atomic_save, call, saved_values


def save_model(wrapped: Function, model: Any, args: Args, kwargs: Kwargs) -> Any:
    arguments = named(wrapped, args, kwargs)
    if not call.is_valid(arguments, args, kwargs):
        return wrapped(*args, **kwargs)
    wrapped = call.by_name(wrapped, args)
    try:
        return _save(wrapped, model, arguments, copies_shared=False)
    except RuntimeError as error:  # rare enough that no other save should pay for a search
        if not (is_on("shared-save") and "tensors share memory" in str(error)):
            raise
    return _save(wrapped, model, arguments, copies_shared=True)


def _save(wrapped: Function, model: Any, arguments: Kwargs, *, copies_shared: bool) -> Any:
    checks = is_on("saved-values") and may_lack_values(model)
    if not (checks or copies_shared):
        return atomic_save.save(wrapped, model, arguments)
    state, is_kept = model.state_dict(), True
    if checks:
        missing = MissingValues(model, state)
        if arguments.get("is_main_process", True):
            refuse_to_save(missing.findings)
        else:
            is_kept = not missing.findings
        missing.fetch_into(state)
    if copies_shared:
        sharing.unshare(state)
    with saved_values.as_state_dict(model, state):
        return atomic_save.save(wrapped, model, arguments, is_kept=is_kept)


def save_pipeline(wrapped: Function, pipeline: Any, args: Args, kwargs: Kwargs) -> Any:
    arguments = named(wrapped, args, kwargs)
    if not call.is_valid(arguments, args, kwargs):
        return wrapped(*args, **kwargs)
    parts = {name: part for name, part in vars(pipeline).items() if name in pipeline.config and part is not None}
    if is_on("saved-values"):
        models = {name: part for name, part in parts.items() if _is_saved_whole(part)}
        refuse_to_save(f._replace(where=name) for name, part in models.items() for f in saved_values.findings_of(part))
    return atomic_save.save(call.by_name(wrapped, args), pipeline, arguments, subfolders=parts)


def _is_saved_whole(part: Any) -> bool:
    """A class with a `save_pretrained` of its own may leave out what it likes."""
    module = getattr(getattr(type(part), "save_pretrained", None), "__module__", "")
    return isinstance(part, nn.Module) and module.endswith(".modeling_utils")
