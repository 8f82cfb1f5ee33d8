"""Which tensor of a model each key of a checkpoint belongs to."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping

from loadguard.report import Finding

# The child names that torch's own wrappers add: (Distributed)DataParallel, compile, checkpointing and FSDP.
_UNSAVED_WRAPPERS = frozenset({"_checkpoint_wrapped_module", "_fsdp_wrapped_module", "_fpw_module"})  # not in keys
WRAPPERS = _UNSAVED_WRAPPERS | {"module", "_orig_mod", "base_layer"}  # and the layer inside an adapter of peft's

Levels = Collection[tuple[str, str]]  # (module path, segment): a level that checkpoints may have or lack there


def without(key: str, wrappers: Collection[str], levels: Levels = ()) -> str:
    *path, leaf = key.split(".")
    kept: list[str] = []
    deepest = max((owner.count(".") + 1 for owner, _ in levels), default=-1)
    for segment in path:
        if segment not in wrappers and (len(kept) > deepest or (".".join(kept), segment) not in levels):
            kept.append(segment)
    return ".".join([*kept, leaf])


def saved_key(name: str) -> str:
    """The `state_dict` key of the tensor at path `name`."""
    return without(name, _UNSAVED_WRAPPERS)


def _unique(items: Iterable[str], form: Callable[[str], str]) -> dict[str, str]:
    """form(item) -> item, for the forms that only one item has."""
    forms = {item: form(item) for item in items}
    counts = Counter(forms.values())
    return {shared: item for item, shared in forms.items() if counts[shared] == 1}


def bare_levels(levels: Iterable[tuple[str, str]]) -> set[tuple[str, str]]:
    """`levels`, outermost first, with their paths spelled the way that `without` walks them."""
    bare: set[tuple[str, str]] = set()
    for path, segment in levels:
        bare.add((without(f"{path}.", WRAPPERS, bare).rstrip(".") if path else "", segment))
    return bare


def rematch(strays: Iterable[str], vacant: Iterable[str], taken: Iterable[str], levels: Levels = ()) -> dict[str, str]:
    """Pair keys that name nothing with tensors that got nothing, where they differ by wrappers or levels alone."""
    strays, vacant = set(strays), set(vacant)
    if not (strays and vacant):
        return {}
    pairs = _pairs(strays, vacant, ())
    if levels:
        # If a subtree already got tensors under its own name, the checkpoint does not lack or add a level there.
        served = {name[:end] for name in (*taken, *pairs.values()) for end, c in enumerate(name) if c == "."}
        for key, name in _pairs(strays - set(pairs), vacant - set(pairs.values()), bare_levels(levels)).items():
            if _branch(name, key) not in served:
                pairs[key] = name
    return pairs


def _pairs(strays: set[str], vacant: set[str], levels: Levels) -> dict[str, str]:
    keys = _unique(strays, lambda key: without(key, WRAPPERS, levels))
    names = _unique(vacant, lambda name: without(name, WRAPPERS, levels))
    return {key: names[form] for form, key in sorted(keys.items()) if form in names}


def _branch(name: str, key: str) -> str:
    """`name` up to and including its first segment that `key` does not share."""
    ours, theirs = name.split("."), key.split(".")
    shared = next((i for i, (a, b) in enumerate(zip(ours, theirs, strict=False)) if a != b), len(ours))
    return ".".join(ours[: shared + 1])


def route(
    keys: Collection[str],
    names: Collection[str],
    rename: Callable[[str], str],
    prefix: str,
    levels: Callable[[], Levels],
    is_part: Callable[[str], bool] = lambda key: False,
) -> dict[str, str]:
    """key -> name for a whole checkpoint. `rename` is the library's own renaming, and `prefix` names the base model.

    A key `is_part` if the library computes its tensor from several, as from codes and their scales.
    """
    renamed = {key: rename(key) for key in keys}
    if all(key == name and name in names for key, name in renamed.items()):
        return renamed
    if wrapped := [key for key in keys if not WRAPPERS.isdisjoint(key.split("."))]:
        foreign = WRAPPERS.difference(*(name.split(".") for name in names))
        unique = _unique(wrapped, lambda key: without(key, foreign))
        unwrapped = {key: bare for bare, key in unique.items() if bare not in renamed}
        renamed.update({key: rename(bare) for key, bare in unwrapped.items()})
    else:
        unwrapped = {}
    # Whether this is a checkpoint of the base model, of a head or of the same class is one choice for all keys.
    dotted = f"{prefix}."
    shifts: list[Callable[[str], str | None]] = [lambda name: name]
    if prefix:
        shifts += [lambda name: dotted + name, lambda name: name[len(dotted) :] if name.startswith(dotted) else None]
    shift = max(shifts, key=lambda shift: sum(shift(name) in names for name in renamed.values()))
    routes = {}
    for key, name in renamed.items():
        own, target = unwrapped.get(key, key), shift(name)
        # A renaming may not take a key from its own tensor to nowhere, or onto a tensor that has its own key.
        if own != name and shift(own) in names and (target not in names or renamed.get(name) == name):
            target = shift(own)
        if target is not None and target in names:
            routes[key] = target
    # A tensor's own key comes before a wrapped one, and that before a renamed one. A library may fuse several of those.
    distance = {key: (shift(key) != name) + (shift(unwrapped.get(key, key)) != name) for key, name in routes.items()}
    nearest = {routes[key]: distance[key] for key in sorted(routes, key=distance.__getitem__, reverse=True)}
    outranked = {
        key for key, name in routes.items() if distance[key] > nearest[name] and not is_part(unwrapped.get(key, key))
    }
    routes = {key: name for key, name in routes.items() if key not in outranked}
    taken = set(routes.values())
    strays = {key: name for key, name in renamed.items() if key not in routes and shift(name) is not None}
    strays = {key: name for key, name in strays.items() if key not in outranked}
    vacant = [name for name in names if name not in taken]
    if strays and vacant:
        pairs = rematch(strays.values(), vacant, taken, levels())
        routes.update({key: pairs[name] for key, name in strays.items() if name in pairs})
    return routes


def rerouted(routes: Mapping[str, str]) -> list[Finding]:
    """The log entries for keys that the library alone would have put elsewhere."""
    return [
        Finding("restored", name, "loaded from the key of that name")
        if key == name
        else Finding("renamed", f"{key} -> {name}", "renamed to fit the model")
        for key, name in routes.items()
    ]
