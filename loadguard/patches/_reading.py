"""Renaming keys as files are read, for the loaders that match keys to names as they are."""

from __future__ import annotations

from typing import Any

from loadguard.core import load
from loadguard.core.keys import rematch, rerouted
from loadguard.core.subject import Subject
from loadguard.patches._calls import Args, Function, Kwargs
from loadguard.patches._transformers import levels


def fit_keys(subject: Subject, state: Any) -> Any:
    """Fit the keys of one file or state dict to the model, in place."""
    routes = subject.routes
    if strays := [key for key in state if key not in subject.names and key not in routes]:
        taken = {*routes.values(), *(key for key in state if key in subject.names)}
        pairs = rematch(strays, subject.names.keys() - taken, taken, levels(subject.model))
        load.note_repairs(subject.model, rerouted(pairs))
        routes.update(pairs)
    routes.update({key: key for key in state if key in subject.names})
    for key in [key for key in state if routes.get(key, key) != key]:
        state[routes[key]] = state.pop(key)
    # Loaders count a tied name without a key as missing. A later shard may still bring a value of its own.
    delivered = set(routes.values())
    for group in subject.ties.groups:
        if source := next((name for name in group if name in state), None):
            state.update({name: state[source] for name in group if name not in delivered})
    return state


def read_file(wrapped: Function, _: None, args: Args, kwargs: Kwargs) -> Any:
    state = wrapped(*args, **kwargs)
    running = load.current()
    if running is None or not isinstance(state, dict) or (args and state is args[0]):
        return state
    running.note_read(str(args[0] if args else kwargs["checkpoint_file"]), state)
    return fit_keys(running.subjects[-1], state) if running.subjects and running.reads_for_subject else state
