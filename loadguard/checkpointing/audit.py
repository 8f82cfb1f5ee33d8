"""The audit of a model's gradient checkpointing."""

from __future__ import annotations

from collections.abc import Iterator

from torch import nn

from loadguard import gates
from loadguard.checkpointing.flags import function_of, has_flag, is_checkpointing, is_on, own_function
from loadguard.checkpointing.inputs import starved
from loadguard.checkpointing.source import FLAG, FUNCTION, constructor_sets, library_of, obeys_flag, usage
from loadguard.report import Finding

_NO_FUNCTION = (
    "checkpointing without function",
    f"{FLAG} is on but there is no {FUNCTION}, so a training step will crash",
    "Use the model's method for enabling checkpointing, or call loadguard.install()",
)
_NO_EFFECT = (
    "checkpointing without effect",
    f"{FLAG} is on but no code acts on it, so no memory is saved",
    "Use the model's method for enabling checkpointing, or set the flag on a module that supports it",
)
_NO_GRADIENT = (
    "checkpointing without gradient",
    "checkpointing is reentrant and the inputs are frozen, so the trainable parameters inside get no gradient",
    "Checkpoint with use_reentrant=False, or call enable_input_require_grads() or loadguard.install()",
)


def findings(model: nn.Module) -> list[Finding]:
    """Flags with no function, flags with no effect, and reentrant checkpointing behind frozen inputs."""
    flagged = {name: module for name, module in model.named_modules() if is_on(module)}
    if not flagged:
        return []
    in_use = any(map(is_checkpointing, flagged.values()))
    names = {
        _NO_FUNCTION: [name for name, m in flagged.items() if usage(m).calls_function and function_of(m) is None],
        _NO_EFFECT: [
            name for name in flagged if not _has_effect(model, name) and not (in_use and _is_vestigial(model, name))
        ],
        _NO_GRADIENT: [] if gates.is_on("reentrant-checkpoint") else starved(model),
    }
    where = type(model).__name__
    return [
        Finding(kind, name or where, cause, remedy, where)
        for (kind, cause, remedy), found in names.items()
        for name in found
    ]


def _has_effect(model: nn.Module, path: str) -> bool:
    """Whether the module at `path`, something in it or something around it is checkpointed."""
    if any(map(is_checkpointing, model.get_submodule(path).modules())):
        return True
    # One that has no flag of its own reads that of a child.
    return any(obeys_flag(outer) and (is_on(outer) or not has_flag(outer)) for outer in _ancestors(model, path))


def _is_vestigial(model: nn.Module, path: str) -> bool:
    """Whether this is one of the libraries' leftover flags, which was only switched on along with the rest."""
    module = model.get_submodule(path)
    library = library_of(type(module))
    if library and own_function(module) is not None:
        return True
    if not library or not constructor_sets(module, FLAG) or any(map(obeys_flag, module.modules())):
        return False
    # Before 0.33, enabling in diffusers leaves no function to tell it by.
    return library == "diffusers" or any(map(is_on, _ancestors(model, path)))


def _ancestors(model: nn.Module, path: str) -> Iterator[nn.Module]:
    while path:
        path = path.rpartition(".")[0]
        yield model.get_submodule(path)
