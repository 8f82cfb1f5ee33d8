"""Random numbers that a constructor seeds itself. They are part of what it computes, so a replay must repeat them."""

from __future__ import annotations

import threading
from typing import Any

import torch
from torch import Tensor

from loadguard.core.log import Step, Stream
from loadguard.core.stack import constructors_running


class _Position:
    """A generator's visible state while the logged draws up to `last` have not advanced it."""

    def __init__(self, state: Tensor, last: Step | None = None) -> None:
        self.state = state
        self.last = last


class _Positions(threading.local):
    seeded: _Position | None = None  # of the global generator, since a constructor seeded it


_positions = _Positions()
_MAX_REDRAWN_BYTES = 64 << 20  # to repeat one draw, all those since the seed must be repeated
_GENERATORS_FOLLOWED = 64
_last_draws: dict[tuple[int, int], Step] = {}  # by explicit generator and the state that the draw left it in


def note_seed(recording: bool) -> None:
    _positions.seeded = _Position(torch.get_rng_state()) if recording and constructors_running() else None


def may_be_seeded(kwargs: dict[str, Any]) -> bool:
    return _positions.seeded is not None or kwargs.get("generator") is not None


def follow(step: Step) -> None:
    """Give a step that was just made its stream, if it draws seeded numbers. Without one they are drawn afresh."""
    if not (step.draws and may_be_seeded(step.kwargs)):
        return
    generator = step.kwargs.get("generator")
    if generator is not None:
        step.kwargs = {**step.kwargs, "generator": None}
    stream = _stream_for(generator)
    if stream is not None and stream.drawn_bytes <= _MAX_REDRAWN_BYTES:
        step.stream, step.is_drawn = stream, any(ref.is_drawn for ref in step.reads)
        _advance(generator, step)


def _stream_for(generator: Any) -> Stream | None:
    if generator is None or generator is torch.default_generator:
        position = _positions.seeded
        if position is None:
            return None
        if not torch.equal(position.state, torch.get_rng_state()):
            _positions.seeded = None
            return None
        return Stream(position.state, position.last)
    if generator.device.type != "cpu":
        return None
    return Stream(generator.get_state(), _last_draws.get(_key(generator)))


def _key(generator: Any) -> tuple[int, int]:
    return id(generator), hash(bytes(generator.get_state().tolist()))


def _advance(generator: Any, step: Step) -> None:
    if generator is None or generator is torch.default_generator:
        if _positions.seeded is not None:
            _positions.seeded.last = step
    else:
        # A draw on meta leaves the generator alone, so without this nudge reseeding could not be told from going on.
        torch.empty(1, device="cpu").random_(generator=generator)
        _last_draws[_key(generator)] = step
        if len(_last_draws) > _GENERATORS_FOLLOWED:  # generators take no weak references
            del _last_draws[next(iter(_last_draws))]
