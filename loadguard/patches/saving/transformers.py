"""The one wrapper of transformers' `save_pretrained`."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Iterator
from contextvars import ContextVar
from typing import Any

from loadguard.core.saving.values import MissingValues, may_lack_values, refuse_to_save
from loadguard.gates import is_on
from loadguard.patches.arguments import Args, Function, Kwargs, named
from loadguard.patches.saving import adapter_save, atomic_save, call, saved_values
from loadguard.patches.transformers.library import modeling_utils

_saving: ContextVar[Any] = ContextVar("loadguard.saving", default=None)


def save_pretrained(wrapped: Function, model: Any, args: Args, kwargs: Kwargs) -> Any:
    arguments = named(wrapped, args, kwargs)
    is_main = arguments.get("is_main_process", True)
    writes = model.should_save_on_this_rank(is_main) if hasattr(model, "should_save_on_this_rank") else True
    if not writes or arguments.get("distributed_checkpoint") or not call.is_valid(arguments, args, kwargs):
        return wrapped(*args, **kwargs)
    given, wrapped = arguments.get("state_dict"), call.by_name(wrapped, args)
    if atomic_save.has_nothing_to_save(arguments):
        return atomic_save.save(wrapped, model, arguments, is_kept=False)
    is_empty, is_kept = given is not None and not given, True
    with contextlib.ExitStack() as steps:
        steps.callback(_saving.reset, _saving.set(model))
        if getattr(model, "_hf_peft_config_loaded", False):
            # Whether a given state dict reaches peft depends on the version, so that is checked when it does.
            adapters = model.active_adapters()[:1] if given is None and is_main else ()
            steps.enter_context(adapter_save.checked(model, arguments, adapters))
        elif is_on("saved-values") and not is_empty and may_lack_values(model, given):
            is_kept = steps.enter_context(_with_values(model, arguments))
        if is_empty:  # Trainer saves this under ZeRO-3, and then deletes the file
            return wrapped(**arguments)
        if is_kept and not _can_be_staged(model, arguments):
            return atomic_save.in_place(wrapped, arguments)
        return atomic_save.save(wrapped, model, arguments, is_kept=is_kept)


@contextlib.contextmanager
def _with_values(model: Any, arguments: Kwargs) -> Iterator[bool]:
    """Yields whether the weights are worth keeping: a rank that is not the main one need not have any."""
    given = arguments.get("state_dict")
    state = model.state_dict() if given is None else given
    missing = MissingValues(model, state, saved_values.ignored_on_save(model))
    if is_main := arguments.get("is_main_process", True):
        refuse_to_save(missing.findings)
    if missing.offloaded and not _fetches_by_shard(model, given):
        state = dict(state)
        missing.fetch_into(state)
        if given is not None:
            arguments["state_dict"] = state
    with saved_values.as_state_dict(model, state) if given is None else contextlib.nullcontext():
        yield is_main or not missing.findings


def _fetches_by_shard(model: Any, given: Any) -> bool:
    """Whether transformers reads the offloaded weights itself, which takes less memory."""
    library, places = modeling_utils(), set(getattr(model, "hf_device_map", {}).values())
    if len(places) < 2 and not (places and hasattr(model, "should_save_on_this_rank")):
        return False
    can_fetch = hasattr(library, "load_offloaded_parameter") or (
        given is None and hasattr(library, "get_state_dict_from_offload")
    )
    return can_fetch and not places.isdisjoint(("cpu", "disk"))


def _can_be_staged(model: Any, arguments: Kwargs) -> bool:
    """A save function of the user's may upload by the path, or write after it has returned."""
    function = None if arguments.get("safe_serialization", True) else arguments.get("save_function")
    if function is not None and str(getattr(function, "__module__", "")).split(".")[0] not in ("torch", "accelerate"):
        return False
    # Ranks that wait for each other inside the call expect the files to be there afterwards.
    is_sharded = getattr(model.config, "distributed_config", None) is not None
    return not is_sharded or hasattr(model, "barrier_after_gathered_checkpoint_save")


def find_identical(wrapped: Function, _: None, args: Args, kwargs: Kwargs) -> Any:
    """transformers drops the names that the class declares as tied, and raises if a tensor still has two."""
    overlapping, identical = result = wrapped(*args, **kwargs)
    if (model := _saving.get()) is None or not (overlapping or identical):
        return result
    state, patterns = named(wrapped, args, kwargs)["state_dict"], modeling_utils()._get_tied_weight_keys(model)
    copied = [name for names in overlapping for name in names]
    for names in identical:
        copied += sorted(name for name in names if not any(re.search(pattern, name) for pattern in patterns))[1:]
    for name in copied:
        state[name] = state[name].clone()
    return [], [names.difference(copied) for names in identical]
