"""Running constructors and loads on real tensors without paying for large random weights.

Memory that is never touched costs nothing. A large weight is allocated, and only its two ends are written.
"""

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

LARGE = 1 << 14  # elements
_END_BYTES = 64
_OVERWRITES = ("copy_", "fill_", "zero_")


def is_large(tensor):
    return tensor.numel() >= LARGE


def ends(tensor):
    """Byte views of the start and the end of a tensor's storage."""
    raw = torch.empty(0, dtype=torch.uint8).set_(tensor.untyped_storage())
    return raw[:_END_BYTES], raw[-_END_BYTES:]


def is_drawn(tensor):
    """Whether the values come from unseeded random numbers, so that no two builds agree on them."""
    return getattr(tensor.untyped_storage(), "drawn", False)


def is_hollow(tensor):
    return getattr(tensor.untyped_storage(), "hollow", False)


def _tensors(value):
    return [leaf for leaf in tree_leaves(value) if isinstance(leaf, Tensor)]


def _hollowed(tensor):
    if not is_hollow(tensor):
        storage = tensor.untyped_storage()
        storage.drawn = storage.hollow = True
        for end in ends(tensor):
            end.random_(1, 60)  # finite in every float format
    return tensor


def _on_meta(func, args, kwargs):
    args, kwargs = tree_map_only(Tensor, lambda tensor: tensor.to("meta"), (args, kwargs))
    takes_device = any(argument.name == "device" for argument in func._schema.arguments)
    return func(*args, **({**kwargs, "device": "meta"} if takes_device else kwargs))


def _allocated(meta):
    """Small results are zero, which ends the loop of a rejection sampler."""
    return _hollowed(torch.empty_like(meta, device="cpu")) if is_large(meta) else torch.zeros_like(meta, device="cpu")


class HollowWeights(TorchDispatchMode):
    """Runs every operator for real, except large random draws and arithmetic on their results."""

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if func.is_view or torch.Tag.inplace_view in func.tags:
            return func(*args, **kwargs)
        name, operands = func.overloadpacket.__name__, _tensors((args, kwargs))
        in_place = name.endswith("_") and not name.startswith("__")
        if name == "zero_" and is_hollow(args[0]):  # a weight that starts at zero
            return args[0]
        if name in _OVERWRITES and args[0].nbytes == args[0].untyped_storage().nbytes():
            vars(args[0].untyped_storage()).clear()
        if name.startswith("new_") or name.endswith("_like"):  # these read only the shape
            operands = []
        draws = torch.Tag.nondeterministic_seeded in func.tags and kwargs.get("generator") is None
        reads_hollow = any(map(is_hollow, operands))
        if in_place and (reads_hollow or (draws and is_large(args[0]))):
            return _hollowed(args[0])
        if reads_hollow or (draws and not in_place) or name == "zeros":
            result = self._out_of_place(func, args, kwargs, reads_hollow, draws)
        else:
            result = func(*args, **kwargs)
        if draws or any(map(is_drawn, operands)):
            for tensor in _tensors(result):
                tensor.untyped_storage().drawn = True
        return result

    @staticmethod
    def _out_of_place(func, args, kwargs, reads_hollow, draws):
        if torch.Tag.data_dependent_output in func.tags or torch.Tag.dynamic_output_shape in func.tags:
            return func(*args, **kwargs)
        shapes = _on_meta(func, args, kwargs)
        if reads_hollow or (draws and any(map(is_large, _tensors(shapes)))):
            return tree_map_only(Tensor, _allocated, shapes)
        if not draws and shapes.nbytes > 64 << 20:
            return torch.empty_like(shapes, device="cpu")  # malloc takes this much from the kernel, already zero
        return func(*args, **kwargs)


class HollowLoad(TorchFunctionMode):
    """Copies only the ends of a hollow weight, and spoils new memory so that it is never right by luck."""

    def __torch_function__(self, func, types, args=(), kwargs=None):
        if func is Tensor.copy_ and is_hollow(args[1]) and not args[0].is_meta and is_large(args[0]):
            for target, source in zip(ends(args[0]), ends(args[1]), strict=True):
                target.copy_(source)
            return args[0]
        result = func(*args, **(kwargs or {}))
        if func is torch.empty_like and not result.is_meta:
            for end in ends(result):
                end.fill_(0xA5)
        return result
