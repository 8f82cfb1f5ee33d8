"""Telling a checkpoint that fits only in part from one that is meant to leave a part of the model new.

Equal shapes alone prove nothing: an old head's layer often has the shape of a new one. So an unused key counts only
where it lies in the same module as what is missing, or where a whole branch has the shapes of a missing one.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from loadguard.report import Finding

Shape = tuple[int, ...]

_SMALLEST_BRANCH = 3  # in matrices. Fewer may well match by chance.


class Item(NamedTuple):
    label: str  # the tensor's name, or the checkpoint's key
    path: str  # where in the model it is, or would be
    shape: Shape


def findings(
    missing: list[Item], unused: list[Item], filled: Mapping[str, Shape], base: str, where: str
) -> list[Finding]:
    """One for each tensor of the body that unused keys could fill. `base` is the path of the body's top module."""
    tree: dict[str, Any] = {}
    for name in filled:
        node = tree
        for segment in name.split("."):
            node = node.setdefault(segment, {})
    lacking, spare = _branches(missing, tree), _branches(unused, tree)
    by_parent: dict[str, list[Item]] = {}
    by_shapes: dict[Any, list[Item]] = {}
    for (parent, _), items in spare.items():
        by_parent.setdefault(parent, []).extend(items)
        by_shapes[None, _signature(items, matrices=True)] = by_shapes[parent, _signature(items)] = items
    siblings: dict[str, list[Item]] = {}
    for (parent, _), items in lacking.items():
        siblings.setdefault(parent, []).extend(items)
    tops = {"", base}
    local = {p for p, items in siblings.items() if p not in tops and _could_fill(by_parent.get(p, []), items)}
    is_mostly_missing = _size(missing) >= sum(map(math.prod, filled.values()))
    is_mostly_unused = is_mostly_missing and 2 * _matched(unused, missing) >= _size(missing)
    found = []
    for (parent, _), items in lacking.items():
        matrices = _signature(items, matrices=True)
        others = by_parent[parent] if parent in local else by_shapes.get((parent, _signature(items)))
        if others is None and sum(count for _, count in matrices) >= _SMALLEST_BRANCH:
            others = by_shapes.get((None, matrices))
        if others := others or (unused if is_mostly_unused else None):
            found.append((items, others))
    if not found:
        return []
    first, others = found[0][0][0], found[0][1]
    example = min(others, key=lambda item: (item.shape != first.shape, -_shared_ending(item.label, first.label)))
    count = len({item.label for others in {id(others): others for _, others in found}.values() for item in others})
    more = f" and {count - 1} more" if count > 1 else ""
    cause = (
        f"not in the checkpoint under that name, while saved tensors that could fit go unused: {example.label}{more}"
    )
    remedy = "Check that the checkpoint is for this class and config, or rename its keys."
    return [Finding("unmatched", item.label, cause, remedy, where) for items, _ in found for item in items]


def _branches(items: Iterable[Item], tree: dict[str, Any]) -> dict[tuple[str, str], list[Item]]:
    """By (the deepest module that got any tensor, the step from there that leads to none)."""
    found: dict[tuple[str, str], list[Item]] = {}
    for item in items:
        node, segments, depth = tree, item.path.split("."), 0
        while depth < len(segments) - 1 and segments[depth] in node:
            node, depth = node[segments[depth]], depth + 1
        found.setdefault((".".join(segments[:depth]), segments[depth]), []).append(item)
    return found


def _form(item: Item) -> Shape:
    """Alike for a transposed tensor, and for a convolution of size 1 and a linear layer."""
    return tuple(sorted(length for length in item.shape if length != 1))


def _signature(items: list[Item], *, matrices: bool = False) -> frozenset[tuple[Shape, int]]:
    return frozenset(Counter(form for form in map(_form, items) if len(form) > 1 or not matrices).items())


def _size(items: list[Item]) -> int:
    return sum(math.prod(item.shape) for item in items)


def _matched(unused: list[Item], missing: list[Item]) -> int:
    shared = Counter(map(_form, unused)) & Counter(map(_form, missing))
    return sum(math.prod(form) * count for form, count in shared.items())


def _could_fill(unused: list[Item], missing: list[Item]) -> bool:
    """Equal totals are tensors that were fused or split."""
    sizes = _size(unused), _size(missing)
    return min(sizes) > 0 and (sizes[0] == sizes[1] or 2 * _matched(unused, missing) >= min(sizes))


def _shared_ending(a: str, b: str) -> int:
    pairs = zip(reversed(a.split(".")), reversed(b.split(".")), strict=False)
    return next((count for count, (x, y) in enumerate(pairs) if x != y), len(b))
