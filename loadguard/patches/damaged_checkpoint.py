"""Name the file and the cause when a checkpoint is damaged, and refuse one whose index promises more than it has."""

from __future__ import annotations

import pickle
from typing import Any

from loadguard.core import damage, load
from loadguard.core.slots import SAVED, slots
from loadguard.core.subject import Subject
from loadguard.patches import _transformers
from loadguard.patches._calls import Args, Function, Kwargs, named, source_of
from loadguard.report import LoadError, load_error_like


def _explaining(wrapped: Function, where: str, args: Args, kwargs: Kwargs) -> Any:
    from safetensors import SafetensorError

    try:
        return wrapped(*args, **kwargs)
    except LoadError:
        raise
    except (OSError, SafetensorError, pickle.UnpicklingError, EOFError, RuntimeError, ValueError, KeyError) as error:
        if findings := damage.explain(error, where):
            raise load_error_like(error, findings) from error
        raise


def from_pretrained(wrapped: Function, cls: type, args: Args, kwargs: Kwargs) -> Any:
    return _explaining(wrapped, load.where(cls, source_of(args, kwargs)), args, kwargs)


def load_checkpoint_in_model(wrapped: Function, _: None, args: Args, kwargs: Kwargs) -> Any:
    call = named(wrapped, args, kwargs)
    return _explaining(wrapped, load.where(call["model"], call["checkpoint"]), args, kwargs)


def transformers_files(wrapped: Function, _: type, args: Args, kwargs: Kwargs) -> Any:
    running = load.current()
    call = named(wrapped, args, kwargs)
    if running is not None and not running.files and call["state_dict"] is None:
        running.files = _transformers.files_of(call)
        running.checks.append(_check_index)
    return wrapped(*args, **kwargs)


def read_file(wrapped: Function, _: None, args: Args, kwargs: Kwargs) -> Any:
    state = wrapped(*args, **kwargs)
    running = load.current()
    if running is not None and args and isinstance(state, dict) and state is not args[0]:
        running.note_read(str(args[0]), state)
        if running.reads_for_subject and _check_index not in running.checks:
            running.checks.insert(0, _check_index)
    return state


def _check_index(subject: Subject) -> None:
    running = subject.load
    lost = damage.lost_keys(running.files or running.read, running.read)
    if not lost:
        return
    # An index may name a tied head or an old buffer that no shard needs to have.
    delivered = {name for key, name in subject.routes.items() if key not in lost}
    held = [slot for slot in slots(subject.model, attributes=False) if slot.kind in SAVED]
    whole = {id(slot.tensor) for slot in held if slot.name in delivered}
    if any(id(slot.tensor) not in whole for slot in held):
        raise LoadError(damage.lost_key_findings(lost, subject.where))
