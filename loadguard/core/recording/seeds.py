"""Random numbers that a constructor seeds itself. They are part of what it computes, so a replay must repeat them."""

from __future__ import annotations

import threading
from typing import Any, NamedTuple

import torch
from torch import Tensor

from loadguard.core.recording.generators import state_digest
from loadguard.core.recording.recipe import Step

_GENERATORS_FOLLOWED = 64


class Position(NamedTuple):
    """Where an eager build's generator would be: at `seed`, or where the draw `after` left off."""

    seed: Tensor
    after: Step | None = None
    drawn_bytes: int = 0  # what a replay has to draw to get there


class _Thread(threading.local):
    # Since a constructor seeded the global generator: its visible state, which draws on meta do not advance.
    seeded: tuple[Tensor, Position] | None = None


_thread = _Thread()
_positions: dict[tuple[int, int], Position] = {}  # by explicit generator and its visible state


def note_seed(seed: int | None) -> None:
    """A recorded constructor seeds the global generator, or with None somebody else does."""
    state = None if seed is None else torch.Generator().manual_seed(seed).get_state()
    _thread.seeded = None if state is None else (state, Position(state))


def may_be_seeded(kwargs: dict[str, Any]) -> bool:
    return _thread.seeded is not None or kwargs.get("generator") is not None


def position_of(generator: Any) -> Position | None:
    """None if the constructor did not seed it."""
    if generator is None or generator is torch.default_generator:
        if _thread.seeded is not None and not torch.equal(_thread.seeded[0], torch.get_rng_state()):
            _thread.seeded = None
        return _thread.seeded and _thread.seeded[1]
    if generator.device.type != "cpu":
        return None
    return _positions.get((id(generator), state_digest(generator))) or Position(generator.get_state())


def move_to(generator: Any, position: Position) -> None:
    if generator is None or generator is torch.default_generator:
        _thread.seeded = torch.get_rng_state(), position
        return
    _positions[id(generator), state_digest(generator)] = position
    if len(_positions) > _GENERATORS_FOLLOWED:  # generators take no weak references
        del _positions[next(iter(_positions))]


def follow(step: Step) -> None:
    """Give a step that was just made its place, if it draws seeded numbers. Without one they are drawn afresh."""
    if not (step.draws and may_be_seeded(step.kwargs)):
        return
    generator = step.kwargs.get("generator")
    if generator is not None:
        step.kwargs = {**step.kwargs, "generator": None}
    if (position := position_of(generator)) is None:
        return
    step.seed, step.after = position.seed, position.after
    step.is_drawn = any(recipe.is_drawn for recipe in step.reads)
    if generator is not None and generator is not torch.default_generator:
        # A draw on meta leaves the generator alone, so without this nudge reseeding could not be told from going on.
        torch.empty(1, device="cpu").random_(generator=generator)
    move_to(generator, Position(position.seed, step, position.drawn_bytes + sum(r.nbytes for r in step.results)))
