"""Inputs other than the example: other sizes of the dynamic axes, other values and padded masks."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import NamedTuple

import torch

Inputs = dict[str, torch.Tensor]
Axis = tuple[str, int]  # an input's name, and the index of one of its axes


class Dimension(NamedTuple):
    """Axes that are resized together."""

    name: str
    size: int
    axes: frozenset[Axis]

    def other_sizes(self) -> list[int]:
        return sorted({1, self.size // 2, self.size + 1, max(2 * self.size, 5)} - {0, self.size})


def _counts_up(tensor: torch.Tensor, axis: int) -> bool:
    """Whether these are positions, which a model may read as several packed texts if they start over."""
    return tensor.dtype in (torch.int32, torch.int64) and bool(
        (tensor.diff(dim=axis) == 1).all() and (tensor.select(axis, 0) == 0).all()
    )


def _real_token_value(mask: torch.Tensor) -> int:
    """1 in transformers, 0 in torch's key_padding_mask. Every row has a real token, and most start with one."""
    has_one, has_zero = bool((mask == 1).any(1).all()), bool((mask == 0).any(1).all())
    return int(has_one) if has_one != has_zero else int(mask[0, 0])


def _other_values(tensor: torch.Tensor, shift: int) -> torch.Tensor:
    """The same values in other places, which keeps token ids within the vocabulary."""
    if tensor.ndim == 0 or tensor.numel() == 0 or _counts_up(tensor, -1):
        return tensor
    return tensor.roll(shift, -1)


def _resized(tensor: torch.Tensor, axis: int, size: int) -> torch.Tensor:
    old = tensor.shape[axis]
    copies = range(-(-size // old))
    if axis == tensor.ndim - 1 and old > 1 and _counts_up(tensor, axis):
        parts = [tensor + copy * old for copy in copies]
    else:  # equal rows would hide a graph that mixes rows up
        parts = [_other_values(tensor, copy) for copy in copies]
    return torch.cat(parts, axis).narrow(axis, 0, size).contiguous()


class Probes:
    """Makes inputs from the example. `keywords` are the model's own names for them."""

    def __init__(
        self, example: Inputs, declared: Mapping[str, Sequence[int | str | None]], keywords: Mapping[str, str]
    ) -> None:
        self.example = example
        self.masks = {
            name: _real_token_value(tensor)
            for name, tensor in example.items()
            if "mask" in f"{name} {keywords.get(name, '')}".lower()
            and tensor.ndim == 2
            and tensor.numel()
            and ((tensor == 0) | (tensor == 1)).all()
        }
        self.dimensions = self._dimensions(declared)

    def _dimensions(self, declared: Mapping[str, Sequence[int | str | None]]) -> list[Dimension]:
        by_name: dict[str, list[Axis]] = {}
        for name, shape in declared.items():
            for index, (symbol, size) in enumerate(zip(shape, self.example[name].shape, strict=False)):
                if not isinstance(symbol, int) and size:
                    by_name.setdefault(symbol or f"{name}[{index}]", []).append((name, index))
        dimensions: list[Dimension] = []
        for symbol, axes in by_name.items():
            new = Dimension(symbol, self._size(axes[0]), frozenset(axes))
            for other in [other for other in dimensions if self._share_a_mask(other.axes, new.axes)]:
                dimensions.remove(other)
                new = other._replace(axes=other.axes | new.axes)
            dimensions.append(new)
        # An input that the exporter dropped still has to follow the others, or torch would reject every probe.
        dropped = [(name, i) for name in self.example.keys() - declared for i in range(self.example[name].ndim)]
        return [
            dimension._replace(axes=dimension.axes | {axis for axis in dropped if self._alike([axis], dimension.axes)})
            for dimension in dimensions
        ]

    def _size(self, axis: Axis) -> int:
        return int(self.example[axis[0]].shape[axis[1]])

    def _alike(self, some: Iterable[Axis], others: Collection[Axis]) -> bool:
        return any(a[1] == b[1] and self._size(a) == self._size(b) for a in some for b in others)

    def _share_a_mask(self, some: frozenset[Axis], others: frozenset[Axis]) -> bool:
        """A mask has the size of what it masks, whatever the file calls its axes."""
        return any(
            i == j and (a in self.masks or b in self.masks) and self.example[a].shape[:2] == self.example[b].shape[:2]
            for a, i in some
            for b, j in others
        )

    def companions(self, dimension: Dimension) -> list[Dimension]:
        """The dimensions that look like this one in the example, itself included. The model may need them equal."""
        return [other for other in self.dimensions if self._alike(other.axes, dimension.axes)]

    def dimension_of(self, name: str, index: int) -> Dimension:
        """One axis, fixed or not, with all that look like it in the example."""
        axis = name, index % self.example[name].ndim
        axes = [(other, i) for other, tensor in self.example.items() for i in range(tensor.ndim)]
        return Dimension(name, self._size(axis), frozenset(each for each in axes if self._alike([each], [axis])))

    def resized(self, sizes: Mapping[Dimension, int]) -> Inputs:
        """The example at other sizes. Masks come out unpadded: cutting one short could leave a row with no token."""
        inputs = dict(self.example)
        for dimension, size in sizes.items():
            for name, index in sorted(dimension.axes):
                inputs[name] = _resized(inputs[name], index, size)
        return inputs | {name: torch.full_like(inputs[name], real) for name, real in self.masks.items()}

    def rearranged(self) -> Inputs:
        return {
            name: tensor if name in self.masks else _other_values(tensor, 1)
            for name, tensor in self.resized({}).items()
        }

    def padded(self, inputs: Inputs) -> Inputs:
        """Pad each row on the right by another amount. On the left, a causal model would have undefined positions."""
        inputs = dict(inputs)
        for name, real in self.masks.items():
            rows, length = inputs[name].shape
            kept = (length // 2 - 1 + torch.arange(rows)[:, None]) % max(length, 1) + 1
            inputs[name] = inputs[name].masked_fill(torch.arange(length) >= kept, 1 - real)
        return inputs
