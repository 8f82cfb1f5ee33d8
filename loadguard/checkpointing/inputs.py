"""Which checkpointed layers get no input that needs a gradient. Any doubt counts in the model's favour."""

from __future__ import annotations

from collections.abc import Iterator

from torch import nn

from loadguard.checkpointing.flags import is_checkpointing, is_reentrant
from loadguard.checkpointing.source import attributes_in_order, forward_parameters, is_whole_layer, names_in

_RAW_INPUTS = {"input_ids", "pixel_values", "input_values", "input_features"}
_COMPUTED_INPUTS = {"inputs_embeds", "encoder_hidden_states", "hidden_states"}


def starved(model: nn.Module) -> list[str]:
    """The modules whose trainable parameters sit under reentrant checkpointing, with only frozen ones before them."""
    owners = {name: m for name, m in model.named_modules() if is_checkpointing(m) and is_reentrant(m)}
    regions = {name: _regions(module) for name, module in owners.items()}
    # What is trained inside such a region passes a gradient on only if something outside feeds it.
    sealed = {id(inner) for parts in regions.values() for part in parts.values() for inner in part.modules()}
    return [
        name
        for name, parts in regions.items()
        if any(
            any(parameter.requires_grad for parameter in part.parameters())
            and _has_frozen_inputs(model, f"{name}.{child}".strip("."), sealed)
            for child, part in parts.items()
        )
    ]


def _regions(owner: nn.Module) -> dict[str, nn.Module]:
    """The parts of `owner` that it runs under checkpointing, by their path from it."""
    if is_whole_layer(owner):
        return {"": owner}
    children = dict(owner.named_children())
    stacks = {name: child for name, child in children.items() if isinstance(child, nn.ModuleList)}
    return stacks or (children if len(children) == 1 else {})


def _has_frozen_inputs(model: nn.Module, path: str, sealed: set[int]) -> bool:
    sources = [module for module in _upstream(model, path) if id(module) not in sealed]
    parameters = [parameter for module in sources for parameter in module.parameters(recurse=False)]
    # With no parameter before it, the layer gets the caller's own tensors, which may well need a gradient.
    return bool(parameters) and not any(p.requires_grad for p in parameters) and not any(map(_asks_for_grad, sources))


def _upstream(model: nn.Module, path: str) -> Iterator[nn.Module]:
    """The modules that may run before the one at `path` and feed it."""
    while path:
        path, _, child = path.rpartition(".")
        parent = model.get_submodule(path)
        yield parent
        for name in _earlier_children(parent, child):
            yield from parent.get_submodule(name).modules()
        takes = set(forward_parameters(parent))
        if takes & _RAW_INPUTS and not takes & _COMPUTED_INPUTS:
            return  # a tower of its own, which nothing else in the model feeds


def _earlier_children(parent: nn.Module, child: str) -> list[str]:
    names = [name for name, _ in parent.named_children()]
    if isinstance(parent, (nn.ModuleList, nn.Sequential)):
        return names[: names.index(child)]
    order = attributes_in_order(parent)
    last = max((index for index, name in enumerate(order) if name == child), default=len(order))
    later = set(order[last:]) - set(order[:last])
    return [name for name in names if name != child and name not in later]


def _asks_for_grad(module: nn.Module) -> bool:
    """Whether a hook, as from `enable_input_require_grads`, or `forward` itself makes a tensor need a gradient."""
    hooks = (*module._forward_hooks.values(), *module._forward_pre_hooks.values())
    names = set(attributes_in_order(module)).union(*map(names_in, hooks), names_in(type(module).forward))
    return bool(names & {"requires_grad", "requires_grad_"})
