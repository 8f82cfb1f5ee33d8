"""Constructors that know of the meta device: what they mean to stay there, and what they may have left undone."""

from __future__ import annotations

import dis
import functools
import itertools
from types import CodeType, FrameType

from loadguard.core.recording.recipe import Step
from loadguard.core.tensors import names_meta

SKIPPED_BRANCH = "left blank by code that acts differently on the meta device"
OTHER_BRANCH = "initialised by code that acts differently on the meta device"


def asks_for_meta(caller: FrameType) -> bool:
    """Whether the running call spells out `"meta"`, unlike a device that was passed in or taken from a tensor."""
    literals = _meta_arguments(caller.f_code)
    return any(offset < caller.f_lasti and line >= caller.f_lineno for offset, line in literals)


@functools.lru_cache(256)
def _meta_arguments(code: CodeType) -> list[tuple[int, int]]:
    """(offset, line) of each `"meta"` that is neither compared with nor one arm of a condition."""
    found, line = [], 0
    lines = dict(dis.findlinestarts(code))
    instructions = list(dis.get_instructions(code)) if any(map(names_meta, code.co_consts)) else []
    for before, this, after in zip(instructions, instructions[1:], instructions[2:], strict=False):
        line = lines.get(this.offset) or line
        is_chosen = this.is_jump_target or "JUMP" in before.opname + after.opname or before.opname == "NOT_TAKEN"
        is_argument = not (is_chosen or after.opname.startswith(("COMPARE", "CONTAINS", "STORE")))
        if this.opname == "LOAD_CONST" and names_meta(this.argval) and is_argument:
            found.append((this.offset, line))
    return found


@functools.lru_cache(256)
def calls_tensor_class(code: CodeType) -> bool:
    """As in `torch.Tensor(3, 4)`, and unlike `isinstance(value, torch.Tensor)`."""
    steps = list(dis.get_instructions(code)) if not {"Tensor", "FloatTensor"}.isdisjoint(code.co_names) else []
    return any(
        this.argval in ("Tensor", "FloatTensor") and after.opname.startswith(("LOAD", "PUSH_NULL"))
        for this, after in itertools.pairwise(steps)
    )


def branches_on_meta(code: CodeType) -> bool:
    return "is_meta" in code.co_names or ("meta" in code.co_consts and "type" in code.co_names)


def only_ties(code: CodeType) -> bool:
    """Whether this is a method such as `_tie_weights`, and names no call that writes in place."""
    return "tie" in code.co_name.split("_") and not any(name.endswith("_") for name in code.co_names)


def is_blank(step: Step | None) -> bool:
    """Whether a tensor is as `empty` or `zeros` made it."""
    return step is None or (step.func is not None and step.func.__name__ == "fill_" and step.args[1:] == (0,))
