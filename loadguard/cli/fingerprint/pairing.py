"""Which tensor of one fingerprint is which of another, when a library has renamed some."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Callable, Hashable

from loadguard.cli.fingerprint import Entry

Tensors = dict[str, Entry]
Pairs = dict[str, str]  # old name -> new name
Key = Callable[[str, Entry], Hashable]

_INDEX = re.compile(r"(?<=[./])\d+(?=\.)|^\d+(?=\.)")


def pair(old: Tensors, new: Tensors) -> Pairs:
    """Equal values show a rename. Names decide where values changed, and where tensors have traded places."""
    pairs = {name: name for name in old if name in new}
    old, new = _unpaired(old, new, pairs)
    by_pattern = _by_pattern(_by_value(old, new, unique=True), old, new)
    for expected in (_by_tail(old, new, by_elimination=False), by_pattern):
        pairs |= _confirmed(_still_open(expected, pairs), old, new)
    pairs |= _by_value(*_unpaired(old, new, pairs), unique=False)
    pairs |= _matching(*_unpaired(old, new, pairs), _bytes, lambda entry: not _is_drawn(entry))
    pairs |= _still_open(by_pattern, pairs)
    pairs |= _by_tail(*_unpaired(old, new, pairs), by_elimination=True)
    # A drawn tensor has no value to be known by.
    return pairs | _matching(
        *_unpaired(old, new, pairs), lambda name, entry: (component_of(name), entry.shape), _is_drawn
    )


def _is_drawn(entry: Entry) -> bool:
    return entry.digest is None


def component_of(name: str) -> str:
    return name.partition("/")[0] if "/" in name else ""


def _bytes(name: str, entry: Entry) -> Hashable:
    return component_of(name), entry.dtype, entry.digest


def _value(name: str, entry: Entry) -> Hashable:
    return component_of(name), entry.shape, entry.dtype, entry.digest


def _unpaired(old: Tensors, new: Tensors, pairs: Pairs) -> tuple[Tensors, Tensors]:
    taken = set(pairs.values())
    return (
        {name: entry for name, entry in old.items() if name not in pairs},
        {name: entry for name, entry in new.items() if name not in taken},
    )


def _still_open(expected: Pairs, pairs: Pairs) -> Pairs:
    taken = set(pairs.values())
    return {before: after for before, after in expected.items() if before not in pairs and after not in taken}


def _grouped(tensors: Tensors, key: Key, eligible: Callable[[Entry], bool]) -> dict[Hashable, list[str]]:
    groups: dict[Hashable, list[str]] = {}
    for name, entry in sorted(tensors.items()):
        if eligible(entry):
            groups.setdefault(key(name, entry), []).append(name)
    return groups


def _matching(
    old: Tensors,
    new: Tensors,
    key: Key,
    eligible: Callable[[Entry], bool] = lambda entry: True,
    unique: bool = False,
) -> Pairs:
    """Pairs with an equal key. If `unique`, only where no other tensor has that key."""
    before, after = _grouped(old, key, eligible), _grouped(new, key, eligible)
    pairs: Pairs = {}
    for shared, names in before.items():
        if not unique or len(names) == len(after.get(shared, ())) == 1:
            pairs.update(zip(names, after.get(shared, ()), strict=False))
    return pairs


def _by_value(old: Tensors, new: Tensors, *, unique: bool) -> Pairs:
    return _matching(old, new, _value, lambda entry: not _is_drawn(entry), unique)


def _by_tail(old: Tensors, new: Tensors, *, by_elimination: bool) -> Pairs:
    """Names that end alike, the longest endings first: a prefix was added, dropped or changed.

    An ending such as "weight" that is unique only by elimination is too weak to overrule equal values.
    """
    pairs: Pairs = {}
    for length in range(max((name.count(".") + 1 for name in old), default=0), 0, -1):

        def tail(name: str, entry: Entry, length: int = length) -> Hashable:
            ending = name.split("/", 1)[-1].split(".")[-length:]
            return component_of(name), entry.shape, numbers_in(name), *ending

        found = _matching(old, new, tail, unique=True)
        pairs |= _still_open(found, pairs)
        if by_elimination:
            old, new = _unpaired(old, new, found)
    return pairs


def _by_pattern(renamed: Pairs, old: Tensors, new: Tensors) -> Pairs:
    """Where each tensor would be if it had been renamed like its counterparts in most other layers."""
    votes = Counter((pattern_of(before), pattern_of(after)) for before, after in renamed.items())
    usual: dict[tuple[str, ...], tuple[str, ...]] = {}
    claimed = set()
    for (before, after), _ in votes.most_common():
        if before not in usual and after not in claimed:
            usual[before] = after
            claimed.add(after)
    located = {(pattern_of(name), *numbers_in(name)): name for name in new}
    expected = {name: located.get((usual.get(pattern_of(name), ()), *numbers_in(name))) for name in old}
    return {before: after for before, after in expected.items() if after}


def pattern_of(name: str) -> tuple[str, ...]:
    return tuple(_INDEX.split(name))


def numbers_in(name: str) -> tuple[str, ...]:
    return tuple(_INDEX.findall(name))


def _confirmed(expected: Pairs, old: Tensors, new: Tensors) -> Pairs:
    """The expected pairs whose values stayed, or went round in a circle. An open chain is a renumbering."""
    moves = {before: (_value(before, old[before]), _value(after, new[after])) for before, after in expected.items()}
    while True:
        left, arrived = {move[0] for move in moves.values()}, {move[1] for move in moves.values()}
        closed = {name: move for name, move in moves.items() if move[0] in arrived and move[1] in left}
        if len(closed) == len(moves):
            return {name: expected[name] for name in closed}
        moves = closed
