"""An optimizer that was given meta parameters trains those that have taken their places.

It changes as late as possible, when it is used: a program may mend its optimizer itself, or keep one on meta.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from loadguard import gates
from loadguard.core.model.places import places_of
from loadguard.core.recording.torch_calls import tensors_in
from loadguard.core.tensors import unobserved
from loadguard.refusal import refuse
from loadguard.report import Finding, log_repairs
from loadguard.wrapping import Switch

_HOOK_KEY = -1  # torch counts up from 0

# By id: the optimizers that hold meta parameters, and those that were made while there was such a one.
_waiting: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
_later: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()


def add_param_group(original: Callable[..., Any], switch: Switch) -> Callable[..., Any]:
    def add(self: Any, param_group: Any) -> Any:
        result = original(self, param_group)
        if switch.on and not torch.compiler.is_compiling():
            _note(self)
        return result

    return add


def _note(optimizer: Any) -> None:
    with unobserved():
        has_meta = any(weight.is_meta for weight in optimizer.param_groups[-1]["params"])
    if has_meta and "_optimizer_step_pre_hooks" in vars(optimizer):
        _waiting[id(optimizer)] = optimizer
        optimizer._optimizer_step_pre_hooks[_HOOK_KEY] = _before_step
    elif _waiting:
        _later[id(optimizer)] = optimizer


def zero_grad(original: Callable[..., Any], switch: Switch) -> Callable[..., Any]:
    def zero(self: Any, *args: Any, **kwargs: Any) -> Any:
        if _HOOK_KEY in getattr(self, "_optimizer_step_pre_hooks", ()):
            _catch_up(self, needs_gradient=True)  # amid a pass of FSDP, the model holds gathered copies
        return original(self, *args, **kwargs)

    return zero


def load_state_dict(original: Callable[..., Any], switch: Switch) -> Callable[..., Any]:
    def load(self: Any, *args: Any, **kwargs: Any) -> Any:
        if _HOOK_KEY in getattr(self, "_optimizer_step_pre_hooks", ()):
            _catch_up(self, is_loading=True)  # or the state would be moved to meta
        return original(self, *args, **kwargs)

    return load


def _before_step(optimizer: Any, args: Any, kwargs: Any) -> None:
    _catch_up(optimizer, is_stepping=True)


@torch._disable_dynamo
def _catch_up(
    optimizer: Any, *, needs_gradient: bool = False, is_loading: bool = False, is_stepping: bool = False
) -> None:
    if id(optimizer) not in _waiting or not gates.is_on("stale-optimizer"):
        return
    with unobserved():
        # A meta gradient shows a dry run, to count memory or FLOPs.
        stale = [weight for weight in _weights_of(optimizer) if weight.is_meta and weight.grad is None]
        taken = {id(weight) for other in (optimizer, *_later.values()) for weight in _weights_of(other)}
        successors: dict[int, list[Tensor]] = {}
        lost = []
        for old in stale:
            for name, new in _successors_of(old):
                if id(new) in taken or (needs_gradient and new.grad is None):
                    continue
                if not is_loading and any(value.is_meta for value in tensors_in(optimizer.state.get(old))):
                    lost += [name] if is_stepping and new.grad is not None else []
                    continue
                taken.add(id(new))
                successors.setdefault(id(old), []).append(new)
        cause = "the optimizer was made, and given its state, while this parameter was on meta, so it would not train"
        refuse(
            Finding("meta", name, cause, "Make the optimizer after the load.", type(optimizer).__name__)
            for name in lost
        )
        if successors:
            _replace(optimizer, successors)
        if not any(weight.is_meta for weight in _weights_of(optimizer)):
            del _waiting[id(optimizer)]
            hooks = optimizer._optimizer_step_pre_hooks
            if not is_stepping or next(reversed(hooks)) == _HOOK_KEY:  # torch is iterating, which lets the last go
                del hooks[_HOOK_KEY]


def _weights_of(optimizer: Any) -> list[Tensor]:
    return [weight for group in optimizer.param_groups for weight in group["params"]]


def _successors_of(old: Tensor) -> list[tuple[str, Tensor]]:
    """Several if a checkpoint has parted a tie."""
    now = ((f"{type(module).__name__}.{key}", module._parameters.get(key)) for module, key in places_of(old))
    return [(name, new) for name, new in now if isinstance(new, nn.Parameter) and not new.is_meta]


def _replace(optimizer: Any, successors: dict[int, list[Tensor]]) -> None:
    for group in optimizer.param_groups:
        for old in group["params"]:
            if id(old) in successors and old in optimizer.state:
                optimizer.state[successors[id(old)][0]] = optimizer.state.pop(old)
        now = [successors.get(id(old), [old]) for old in group["params"]]
        if "param_names" in group:
            group["param_names"] = [name for name, new in zip(group["param_names"], now, strict=True) for _ in new]
        group["params"][:] = [weight for new in now for weight in new]  # LBFGS holds this list
    cause = "were on the meta device when it was made, and it now trains those that took their places"
    log_repairs([Finding("restored", f"{len(successors)} parameters", cause, where=type(optimizer).__name__)])
