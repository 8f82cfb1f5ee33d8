"""Which recipes have to be replayed together, and giving their draws seeds that no order of replay changes."""

from __future__ import annotations

import hashlib
from collections.abc import Iterable

from loadguard.core.recording.recipe import Recipe, Step

_SEED_BYTES = 4  # all that the CPU generator uses


def _earlier(step: Step) -> list[Step | None]:
    return [] if step.pinned is not None else [step.after, *(recipe.step for recipe in step.reads)]


def independent(recipes: list[Recipe]) -> list[list[int]]:
    """The positions of the recipes, in groups that share no step and no storage."""
    leaders = list(range(len(recipes)))

    def leader_of(position: int) -> int:
        while leaders[position] != position:
            leaders[position] = position = leaders[leaders[position]]
        return position

    first_users: dict[int, int] = {}  # by token or order, which come from one counter
    for position, recipe in enumerate(recipes):
        leaders[leader_of(position)] = leader_of(first_users.setdefault(recipe.token, position))
        pending = [recipe.step]
        while pending:
            if (step := pending.pop()) is None:
                continue
            if step.order in first_users:
                leaders[leader_of(position)] = leader_of(first_users[step.order])
            else:
                first_users[step.order] = position
                pending += _earlier(step)
    groups: dict[int, list[int]] = {}
    for position in range(len(recipes)):
        groups.setdefault(leader_of(position), []).append(position)
    return list(groups.values())


def seed_draws(named: Iterable[tuple[str, Recipe]], seed: int, *, replaces: bool) -> None:
    """Seed each draw by the name of the first tensor that needs it. Unless `replaces`, an earlier seed is kept."""
    seen: set[int] = set()
    taken: set[int] = set()
    for name, recipe in named:
        pending, count = [recipe.step], 0
        while pending:
            if (step := pending.pop()) is None or step.order in seen:
                continue
            seen.add(step.order)
            pending += _earlier(step)
            if step.draws and step.seed is None and (replaces or step.own_seed is None):
                key = f"{seed} {count} {name}".encode(errors="backslashreplace")
                own = int.from_bytes(hashlib.blake2s(key, digest_size=_SEED_BYTES).digest(), "little")
                while own in taken:  # among 50,000 experts, two would often be equal
                    own = (own + 1) % 256**_SEED_BYTES
                taken.add(own)
                step.own_seed, count = own, count + 1
