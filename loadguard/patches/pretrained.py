"""The steps of loading from files that the libraries have in common."""

from __future__ import annotations

import contextlib
from typing import Any

from loadguard.checkpointing.source import library_of
from loadguard.core.loading import loader_call
from loadguard.core.loading.loader_call import LoaderCall, where
from loadguard.gates import is_on
from loadguard.patches import damaged_checkpoint, load_threads, nested_load
from loadguard.patches.arguments import Args, Function, Kwargs, source_of
from loadguard.patches.saving.stale_weights import refuse_older_save
from loadguard.patches.transformers.library import levels


def from_pretrained(wrapped: Function, cls: type, args: Args, kwargs: Kwargs, **settings: bool) -> Any:
    source = source_of(args, kwargs)
    if is_on("stale-weights"):
        refuse_older_save(cls, source, kwargs)
    with contextlib.ExitStack() as steps:
        if is_on("nested-load") and nested_load.is_nested():
            kwargs = steps.enter_context(nested_load.for_real(cls, kwargs))
        if is_on("damaged-checkpoint"):
            steps.enter_context(damaged_checkpoint.explained(where(cls, source), source))
        if is_on("load-threads"):
            steps.enter_context(load_threads.locking_the_default_dtype())
        # The libraries' own classes compute nothing from their parameters, so recording would only slow them down.
        return LoaderCall(source, kwargs, is_recorded=not library_of(cls), **settings).run(wrapped, *args, **kwargs)


def read_file(wrapped: Function, args: Args, kwargs: Kwargs) -> Any:
    """Note the keys of a file, and fit them to the model where the loader takes them as they are."""
    state = wrapped(*args, **kwargs)
    call = loader_call.current()
    if call is None or not isinstance(state, dict) or (args and state is args[0]):
        return state
    call.saved.note_read(str(args[0] if args else kwargs["checkpoint_file"]), state, lambda: wrapped(*args, **kwargs))
    if call.on_read:
        return call.on_read(state)
    if call.repairs and call.fits_files and call.repairs_tensors:
        return call.repairs[-1].fit_keys(state, lambda: levels(call.repairs[-1].model))
    return state
