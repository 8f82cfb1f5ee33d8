"""Tensors that a library has fused, split or transposed. Digests prove each part, also one that no input reaches."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

from loadguard.cli.fingerprint.digest import digest_of
from loadguard.cli.fingerprint.pairing import Tensors, component_of, numbers_in, pattern_of

_MOST_JOINED = 4
_MOST_CANDIDATES = 8

Column = tuple[str, ...]  # one tensor, or the same tensor of each expert in the order of their numbers


class Layout(NamedTuple):
    """For each expert, one tensor of each column, joined along `dim`. Then the experts, one after the other."""

    columns: tuple[Column, ...]
    is_transposed: bool
    dim: int

    @property
    def names(self) -> list[str]:
        return [name for column in self.columns for name in column]

    @property
    def kind(self) -> tuple[Any, ...]:
        return *(pattern_of(column[0]) for column in self.columns), self.is_transposed, self.dim


class Rearrangement(NamedTuple):
    old: list[str]
    new: list[str]
    damaged: list[str]  # the old tensors whose place holds other values


def rearrangements(old: Tensors, new: Tensors, live: Mapping[str, Any]) -> Iterator[Rearrangement]:
    """Among tensors that have no counterpart. `live` has the values of the new ones."""
    old, new = dict(old), dict(new)
    known: set[tuple[Any, ...]] = set()  # every layer is rearranged alike, and a wrong guess costs a read
    for whole, layout, damaged in _best(new, old, known, lambda name, each: _cut(live[name], each, old)):
        yield Rearrangement(layout.names, [whole], damaged)
    for whole, layout, _ in _best(old, new, known, lambda name, each: _join(old[name].digest, each, live)):
        yield Rearrangement([whole], layout.names, [])


def _best(
    wholes: Tensors, parts: Tensors, known: set[tuple[Any, ...]], misfits: Callable[[str, Layout], list[str]]
) -> Iterator[tuple[str, Layout, list[str]]]:
    """The layout that fits each whole best. What it explains is taken out of both tables."""
    columns = _columns(parts)
    for name, entry in list(wholes.items()):
        nearby = columns.get((component_of(name), entry.dtype, numbers_in(name)), [])
        layouts = _layouts(entry.shape, [each for each in nearby if all(part in parts for part in each)], parts)
        tried = []
        for layout in sorted(layouts, key=lambda layout: layout.kind not in known):
            tried.append((misfits(name, layout), layout))
            if not tried[-1][0]:
                known.add(layout.kind)
                break
        damaged, best = min(tried, key=lambda each: len(each[0]) / len(each[1].names), default=([], None))
        if best and 2 * len(damaged) <= len(best.names):
            yield name, best, damaged
            del wholes[name]
            for part in best.names:
                del parts[part]


def _columns(parts: Tensors) -> dict[tuple[Any, ...], list[Column]]:
    """By component, dtype and layer."""
    columns: dict[tuple[Any, ...], list[Column]] = {}
    families: dict[tuple[Any, ...], dict[int, str]] = {}
    for name, entry in parts.items():
        numbers = numbers_in(name)
        columns.setdefault((component_of(name), entry.dtype, numbers), []).append((name,))
        if numbers:
            place = component_of(name), entry.dtype, numbers[:-1]
            families.setdefault((place, pattern_of(name), entry.shape), {})[int(numbers[-1])] = name
    for (place, _, _), members in families.items():
        columns.setdefault(place, []).append(tuple(members[number] for number in sorted(members)))
    return columns


def _layouts(shape: tuple[int, ...], columns: list[Column], parts: Tensors) -> Iterator[Layout]:
    sizes = {column: len(column) * math.prod(parts[column[0]].shape) for column in columns}
    fitting = [column for column in columns if 0 < sizes[column] <= math.prod(shape)]
    for count in range(1, _MOST_JOINED + 1 if len(fitting) <= _MOST_CANDIDATES else 2):
        for chosen in itertools.permutations(fitting, count):
            if sum(map(sizes.__getitem__, chosen)) != math.prod(shape) or len(set(map(len, chosen))) > 1:
                continue
            rank = min(len(parts[column[0]].shape) for column in chosen)
            for is_transposed, dim in itertools.product(
                (False, True)[: 1 + (rank > 1)], range(rank if count > 1 else 1)
            ):
                layout = Layout(chosen, is_transposed, dim)
                if rank and (block := _block(layout, parts)):
                    experts = len(chosen[0])
                    if _squeezed(shape) in (_squeezed((experts, *block)), _squeezed((experts * block[0], *block[1:]))):
                        yield layout


def _squeezed(shape: tuple[int, ...]) -> list[int]:
    return [size for size in shape if size != 1]


def _shapes(layout: Layout, parts: Tensors) -> list[tuple[int, ...]]:
    shapes = [parts[column[0]].shape for column in layout.columns]
    return [(*shape[:-2], shape[-1], shape[-2]) for shape in shapes] if layout.is_transposed else shapes


def _block(layout: Layout, parts: Tensors) -> tuple[int, ...] | None:
    """The shape of one expert's tensors once they are joined."""
    shapes, dim = _shapes(layout, parts), layout.dim
    if len({(shape[:dim], shape[dim + 1 :]) for shape in shapes}) > 1:
        return None
    return *shapes[0][:dim], sum(shape[dim] for shape in shapes), *shapes[0][dim + 1 :]


def _cut(whole: Any, layout: Layout, parts: Tensors) -> list[str]:
    sizes = [shape[layout.dim] for shape in _shapes(layout, parts)]
    blocks = whole.detach().reshape(-1, *_block(layout, parts) or ())
    return [
        name
        for block, names in zip(blocks, zip(*layout.columns, strict=True), strict=True)
        for name, piece in zip(names, block.split(sizes, layout.dim), strict=True)
        if digest_of([piece.mT if layout.is_transposed else piece]) != parts[name].digest
    ]


def _join(digest: str | None, layout: Layout, live: Mapping[str, Any]) -> list[str]:
    import torch

    blocks = (
        torch.cat(
            [live[name].detach().mT if layout.is_transposed else live[name].detach() for name in names], layout.dim
        )
        for names in zip(*layout.columns, strict=True)
    )
    return [] if digest_of(blocks) == digest else layout.names
