"""The forward pre-hook of a module with unfilled slots, which may still be filled after the load."""

from __future__ import annotations

import weakref
from collections import OrderedDict
from collections.abc import Callable, Collection, Iterable
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor, nn

from loadguard import gates
from loadguard.core.loading import loader_call
from loadguard.core.loading.allowances import refuse_unfilled
from loadguard.core.model import markers, places
from loadguard.core.model.slots import PARAMETER, SAVED, Slot, all_modules, children_of, slots
from loadguard.core.model.unfilled import doubt_about
from loadguard.core.notes import note_of
from loadguard.core.tensors import plain_torch, runs_eagerly, storage_of

_BEFORE_OTHERS, _AFTER_OTHERS = -1, -2  # keys among the hooks, where torch counts up from 0
_PART_OF_FLAT = frozenset({"_fsdp_flattened", "_is_flat_param"})  # one storage has filled and unfilled weights
_COMPILER_PASSES_MODULES = bool(torch.__version__ >= "2.13")

checks: list[Callable[[nn.Module], None]] = []  # the patch's: it needs a repair, which needs this module
owners_in_doubt: weakref.WeakValueDictionary[int, nn.Module] = weakref.WeakValueDictionary()  # by the ids of parts
checked: weakref.WeakValueDictionary[int, nn.Module] = weakref.WeakValueDictionary()  # models that have had a forward
watched: weakref.WeakValueDictionary[int, nn.Module] = weakref.WeakValueDictionary()  # by id, as are the next two
_has_watched = False


@runs_eagerly
def check_first_forward(module: nn.Module, args: Any) -> None:
    if torch.compiler.is_compiling():
        if _COMPILER_PASSES_MODULES:
            _check_while_compiling(module)
    elif not gates.is_on("first-forward"):
        unwatch(module)
    elif is_watched(module):
        checks[0](module)


def _check_while_compiling(module: nn.Module) -> None:
    """torch.compile runs this once, as it traces, and must find the module and its hooks unchanged afterwards."""
    if children_of(module) or not gates.is_on("first-forward"):
        return  # no read can be seen here, so only a layer that is certain to use its weights counts
    with plain_torch():
        weights = [slot for slot in slots(module, attributes=False) if slot.kind == PARAMETER]
        names = getattr(getattr(type(module).forward, "__code__", None), "co_names", ())
        used = [slot for slot in weights if slot.key in names and not markers.is_partly_written(slot.tensor)]
        if unfilled := [slot for slot in used if markers.is_unfilled(slot.tensor)]:
            refuse_unfilled((slot._replace(name=note_of(slot.tensor).name or slot.name) for slot in unfilled), "")


# What torch.compiler.assume_constant_result sets. Calling that would import the whole compiler.
vars(_check_while_compiling)["_dynamo_marked_constant"] = True


def watch_registered(module: nn.Module, key: str, tensor: Tensor) -> None:
    """Check a module for as long as this meta tensor lives."""
    global _has_watched
    _has_watched = True
    places.register(module, key, tensor, check_first_forward if gates.is_on("first-forward") else None)


def watch(model: nn.Module, unfilled: list[Slot], modules: list[nn.Module] | None = None) -> None:
    """Check the modules that hold unfilled slots and those around them, and no other module in `model`."""
    global _has_watched
    modules = modules or all_modules(model)
    for module in modules:
        if module._forward_pre_hooks:
            unwatch(module)
    checked.pop(id(model), None)
    watched.pop(id(model), None)
    for slot in unfilled if loader_call.current() is not None else ():
        if slot.kind == PARAMETER and (note := note_of(slot.tensor)).token is not None and not note.places:
            note.doubt = "built by from_pretrained, which leaves out the initialisation"
    if not (unfilled and gates.is_on("first-forward")):
        return
    _has_watched, watched[id(model)] = True, model
    for slot in unfilled:
        if (note := note_of(slot.tensor)).marker is not None:
            note.name = slot.name
    for owner in {id(slot.module): slot.module for slot in unfilled if is_in_doubt(slot)}.values():
        owners_in_doubt.update((id(part), owner) for part in all_modules(owner))
    around = _around(modules, [slot.module for slot in unfilled])
    sharded = _around(modules, [s.module for s in unfilled if storage_of(s.tensor) is None and not s.tensor.is_meta])
    for module in modules:
        hooks = module._forward_pre_hooks
        if id(module) in sharded and hooks:  # FSDP's hook swaps shards for gathered copies
            hooks[_BEFORE_OTHERS] = check_first_forward
            hooks.move_to_end(_BEFORE_OTHERS, last=False)
        if id(module) in around or id(module) in owners_in_doubt:
            watch_once_more(module)


def watch_once_more(module: nn.Module) -> None:
    module._forward_pre_hooks[_AFTER_OTHERS] = check_first_forward


def is_in_doubt(slot: Slot) -> bool:
    return slot.kind not in SAVED and bool(doubt_about(slot))


def _around(modules: list[nn.Module], inner: list[nn.Module]) -> set[int]:
    """The ids of the `inner` modules, and of the `modules` that hold them at any depth."""
    parents: dict[int, list[int]] = {}
    for module in modules if inner else ():
        for child in children_of(module):
            parents.setdefault(id(child), []).append(id(module))
    found = list({id(module) for module in inner})
    for module_id in found:
        found += parents.pop(module_id, ())
    return set(found)


def is_watched(module: nn.Module) -> bool:
    hooks = module.__dict__.get("_forward_pre_hooks")
    return bool(hooks) and any(hook is check_first_forward for hook in list(hooks.values()))


def unwatch(module: nn.Module) -> None:
    hooks = module._forward_pre_hooks
    for key, hook in list(dict.items(hooks)):
        if hook is check_first_forward:
            hooks.pop(key, None)
    if owners_in_doubt:
        owners_in_doubt.pop(id(module), None)


def hooks_without_check(hooks: dict[int, Any]) -> dict[int, Any]:
    return OrderedDict((key, hook) for key, hook in hooks.items() if hook is not check_first_forward)


def may_be_unfilled(model: nn.Module, modules: list[nn.Module] | None = None) -> bool:
    """False for a model that never had a meta or unfilled tensor, at next to no cost."""
    if not gates.is_on("first-forward"):
        return _has_watched or markers.were_placed  # there are no hooks to tell by
    hooked = filter(attrgetter("_forward_pre_hooks"), modules or all_modules(model)) if _has_watched else ()
    return any(map(is_watched, hooked))


def find_copied_markers(held: Iterable[Slot], loaded: Collection[str] = ()) -> None:
    """Find memory that was unfilled when its module was last seen, and has since been cast or gathered."""
    for slot in held if markers.were_placed else ():
        if _AFTER_OTHERS in slot.module._forward_pre_hooks and slot.kind == PARAMETER and slot.name not in loaded:
            tensor = slot.current()
            if isinstance(tensor, nn.Parameter) and _PART_OF_FLAT.isdisjoint(vars(tensor)):
                markers.notice_copy(tensor)
