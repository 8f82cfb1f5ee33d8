"""Keys that were saved inside a wrapper that is not one of torch's, such as a Lightning module or XLA's FSDP."""

from __future__ import annotations

from collections.abc import Callable, Collection
from typing import Any

from loadguard.core.keys import without

Routes = dict[str, str]  # key -> name

_DEEPEST_PREFIX = 6
_DEEPEST_KEY = 64


def reroute(
    keys: Collection[str], routes: Routes, names: Collection[str], body: set[str], route: Callable[[list[str]], Routes]
) -> Routes:
    """`routes`, or better ones that fill more of `body`: the vacant tensors that are no new head."""

    def attempt(change: Callable[[str], str]) -> Routes:
        changed = {key: change(key) for key in keys}
        again = route(list(changed.values())) if len(set(changed.values())) == len(changed) else {}
        return {key: again[form] for key, form in changed.items() if form in again}

    for prefix in () if routes else common_prefixes(keys):
        if body <= set((again := attempt(lambda key: key[len(prefix) :])).values()):  # noqa: B023  It is called at once.
            return again
    if not (wrappers := _only_children(keys).difference(*(name.split(".") for name in names))):
        return routes
    again = attempt(lambda key: without(key, wrappers))
    proven = wrappers.intersection(s for key, name in again.items() if name in body for s in key.split("."))
    proven = proven.difference(*(key.split(".") for key in keys if key not in again))
    again = attempt(lambda key: without(key, proven)) if proven else {}
    return again if again and routes.items() <= again.items() else routes


def common_prefixes(keys: Collection[str]) -> list[str]:
    """The modules that hold every key, outermost first."""
    path = min(keys, default="").split(".", _DEEPEST_PREFIX)[:-1]
    prefixes = ("".join(f"{segment}." for segment in path[: depth + 1]) for depth in range(len(path)))
    return [prefix for prefix in prefixes if max(keys).startswith(prefix)]


def _only_children(keys: Collection[str]) -> set[str]:
    """The names of the inner modules that have no sibling anywhere. A wrapper holds nothing but what it wraps."""
    tree: dict[str, Any] = {}
    for key in keys:
        node = tree
        for segment in key.split(".", _DEEPEST_KEY):
            node = node.setdefault(segment, {})
    alone: set[str] = set()
    accompanied = set(tree)
    pending = list(tree.values())
    for node in pending:
        (alone if len(node) == 1 and all(node.values()) else accompanied).update(node)
        pending += node.values()
    return {segment for segment in alone - accompanied if not segment.isdigit()}
