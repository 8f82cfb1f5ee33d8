"""What follows from a change to a module's checkpointing flag or function.

All of it happens at the assignment and leaves only the attributes that the libraries' enable methods would, so forward
runs the libraries' code alone. Writes go to `__dict__`, where they do not count as the user's.
"""

from __future__ import annotations

from typing import Any
from weakref import WeakValueDictionary

from torch import nn
from torch.utils.checkpoint import checkpoint

from loadguard.checkpointing.default_function import default_for, is_default
from loadguard.checkpointing.flags import has_flag, is_on, own_function
from loadguard.checkpointing.source import FLAG, FUNCTION, constructor_sets, library_of, obeys_flag, usage
from loadguard.core.model.slots import all_modules, children_of

INHERITED = "_gradient_checkpointing_is_inherited"  # on a module that was switched on along with one around it

# Modules, by id, that were given a function after their flag was last set.
_function_is_fresh: WeakValueDictionary[int, nn.Module] = WeakValueDictionary()


def flag_was_set(module: nn.Module, was_on: bool) -> None:
    fresh = _function_is_fresh.pop(id(module), None) is not None
    module.__dict__.pop(INHERITED, None)
    if is_on(module):
        if not (was_on or fresh):
            _drop_placeholder(module)
        _switch_on(module)
    elif was_on:
        for each in (module, *(inner for inner in _governed(module) if INHERITED in inner.__dict__)):
            _switch_off(each)


def function_was_set(module: nn.Module, previous: Any) -> None:
    _function_is_fresh[id(module)] = module
    if is_on(module) and own_function(module) is not None:
        for inner in _governed(module):
            if is_on(inner) and (own_function(inner) is previous or is_default(own_function(inner))):
                inner.__dict__[FUNCTION] = own_function(module)


def catch_up(module: nn.Module) -> None:
    """Act on a flag that was switched on out of sight: before install() or in a pickle."""
    if is_default(own_function(module)) and INHERITED not in module.__dict__:
        _clear_function(module)
    _give_function(module)
    if all(map(_is_untouched, _governed(module))):
        _switch_on(module)


def _switch_on(module: nn.Module) -> None:
    _give_function(module)
    governed = _governed(module)
    settled = _in_stacks_that_work(module) if governed else set()
    cache_is_off = usage(module).reads_flag or any(usage(m).reads_flag and not obeys_flag(m) for m in governed)
    for inner in governed:
        if id(inner) not in settled and not is_on(inner):
            inner.__dict__.update({FLAG: True, INHERITED: True})
            _drop_placeholder(inner)
            if usage(inner).calls_function and _chosen_function(module) is not None:
                inner.__dict__[FUNCTION] = own_function(module)
            _give_function(inner, cache_is_off=cache_is_off)


def _in_stacks_that_work(module: nn.Module) -> set[int]:
    """Where some layers of a stack were given a flag and a function, the others are off on purpose."""
    stacks = [m for m in all_modules(module) if isinstance(m, nn.ModuleList)]
    return {
        id(inner)
        for stack in stacks
        if any(is_on(m) and _chosen_function(m) is not None for m in children_of(stack))
        for inner in all_modules(stack)
    }


def _switch_off(module: nn.Module) -> None:
    module.__dict__.pop(INHERITED, None)
    if is_on(module):
        module.__dict__[FLAG] = False
        if getattr(type(module), FLAG, None) is False:
            del module.__dict__[FLAG]
    if is_default(own_function(module)):
        _clear_function(module)


def _give_function(module: nn.Module, *, cache_is_off: bool = False) -> None:
    # Looked up on the class, the default of this patch is None.
    missing = module.__dict__.get(FUNCTION, getattr(type(module), FUNCTION, None)) is None
    if missing and FUNCTION not in module.__dict__.get("_modules", ()) and usage(module).calls_function:
        module.__dict__[FUNCTION] = default_for(module, cache_is_off=cache_is_off)


def _chosen_function(module: nn.Module) -> Any:
    return None if is_default(own_function(module)) else own_function(module)


def _drop_placeholder(module: nn.Module) -> None:
    """The disable methods leave torch's bare `checkpoint` behind, which is reentrant and which nobody chose."""
    if own_function(module) is checkpoint:
        _clear_function(module)


def _clear_function(module: nn.Module) -> None:
    del module.__dict__[FUNCTION]
    if any(base.__name__ == "ModelMixin" for base in type(module).__mro__) and constructor_sets(module, FUNCTION):
        module.__dict__[FUNCTION] = None


def _is_untouched(module: nn.Module) -> bool:
    overrides_class = FLAG in module.__dict__ and hasattr(type(module), FLAG)
    return not (is_on(module) or overrides_class) and own_function(module) is None


def _governed(module: nn.Module) -> list[nn.Module]:
    """The flagged modules within one of the libraries' own that does no checkpointing itself.

    On any other class the flag may be an option with a meaning of its own.
    """
    # FSDP and parametrizations put a subclass of torch's making in the place of the class.
    own_class = next((cls for cls in type(module).__mro__ if not cls.__module__.startswith("torch.")), object)
    inner = [m for m in all_modules(module) if m is not module and has_flag(m)] if library_of(own_class) else []
    return [] if not inner or obeys_flag(module) else inner
