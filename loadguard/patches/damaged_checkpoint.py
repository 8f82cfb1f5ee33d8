"""Name the file and the cause when a checkpoint is damaged, and refuse one whose index promises more than it has."""

from __future__ import annotations

import contextlib
import pickle
from collections.abc import Iterator

from loadguard.core import damaged_files
from loadguard.core.keys import route
from loadguard.core.loading.loader_repair import LoaderRepair
from loadguard.gates import is_on
from loadguard.patches.transformers.library import levels
from loadguard.refusal import refuse
from loadguard.report import LoadError, load_error_like


@contextlib.contextmanager
def explained(where: str, source: object) -> Iterator[None]:
    from safetensors import SafetensorError

    try:
        yield
    except LoadError:
        raise
    except (OSError, SafetensorError, pickle.UnpicklingError, EOFError, RuntimeError, ValueError, KeyError) as error:
        if findings := damaged_files.explain(error, where, source):
            raise load_error_like(error, findings) from error
        raise


def check_index(repair: LoaderRepair) -> None:
    lost, present = damaged_files.lost_keys(repair.call.saved.files) if is_on("damaged-checkpoint") else ({}, set())
    if not lost:
        return
    # An index may name a tied head or an old buffer that the model does not need.
    prefix = getattr(repair.model, "base_model_prefix", "")
    routes = route([*present, *lost], repair.names, repair.rename, prefix, lambda: levels(repair.model))
    tensors = {name: id(tensor) for name, tensor in repair.saved_now()}
    delivered = {name: None for key, name in routes.items() if key in present}
    whole = {tensors.get(name) for name in (*delivered, *repair.ties.with_every_name(delivered))}
    if any(key in routes and tensors.get(routes[key]) not in whole for key in lost):
        refuse(damaged_files.lost_key_findings(lost, repair.where))
