"""transformers saves some models under older names, or with their experts apart. Only `from_pretrained` undoes that."""

from __future__ import annotations

import copy
import functools
import re
import sys
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any

from torch import Tensor, nn

from loadguard.catalogue.behaviours import IS_VERSION_5
from loadguard.core.keys import route
from loadguard.gates import holds
from loadguard.patches.transformers import library

_LEGACY_NAMES = {
    "beta": "bias",
    "gamma": "weight",
    "weight_g": "parametrizations.weight.original0",
    "weight_v": "parametrizations.weight.original1",
}


def renaming_in_4(model: Any, patterns: Mapping[str, str] | None) -> Callable[[str], str]:
    fix = getattr(model, "_fix_state_dict_key_on_load", _fix_before_4_48)

    def rename(key: str) -> str:
        key = fixed[0] if isinstance(fixed := fix(key), tuple) else fixed
        for pattern, replacement in (patterns or {}).items():
            key, count = re.subn(pattern, replacement, key)
            if count:
                break
        return key

    return functools.cache(rename)


def _fix_before_4_48(key: str) -> str:
    return next((key.replace(old, new) for old, new in _LEGACY_NAMES.items() if old in key), key)


def _in_order(key: str) -> list[tuple[int, str]]:
    """Expert 10 comes after expert 9."""
    return [(len(segment) if segment.isdigit() else 0, segment) for segment in key.split(".")]


def of(model: nn.Module) -> Conversions | None:
    return Conversions(model) if isinstance(model, library.model_base()) else None


class Conversions:
    """The library's own table for one model."""

    def __init__(self, model: Any) -> None:
        self.model = model
        self.converters: list[Any] = []
        if not holds(IS_VERSION_5):
            rename = renaming_in_4(model, getattr(model, "_checkpoint_conversion_mapping", None))
            self.look_up: Callable[[str], tuple[str, str | None]] = lambda key: (rename(key), None)
            return
        core = sys.modules["transformers.core_model_loading"]
        transforms = sys.modules["transformers.conversion_mapping"].get_model_conversion_mapping(model)
        known = {tuple(transform.source_patterns) for transform in transforms}
        # A `key_mapping` that the model was loaded with is undone when it is saved.
        own = [t for t in vars(model).get("_weight_conversions") or () if tuple(t.source_patterns) not in known]
        renamings = [t for t in (*copy.deepcopy(own), *transforms) if isinstance(t, core.WeightRenaming)]
        self.converters = converters = [t for t in transforms if isinstance(t, core.WeightConverter)]
        self.look_up = functools.cache(lambda key: core.rename_source_key(key, renamings, converters))

    def routes(self, keys: Collection[str], names: Collection[str]) -> dict[str, str]:
        ordered = sorted((key for key in keys if isinstance(key, str)), key=_in_order)
        prefix = self.model.base_model_prefix
        return route(
            ordered, names, lambda key: self.look_up(key)[0], prefix, lambda: library.levels(self.model), self.computes
        )

    def changes(self, key: str) -> bool:
        return self.look_up(key) != (key, None)

    def computes(self, key: str) -> bool:
        """Whether its value is fused with others, split or rearranged."""
        return self.look_up(key)[1] is not None

    def computed(
        self, routes: Mapping[str, str], state: Mapping[str, Any]
    ) -> Iterator[tuple[list[str], dict[str, Tensor]]]:
        """For each tensor that is computed from keys: those keys, and the values by name."""
        groups: dict[str, list[str]] = {}
        for key in sorted(filter(self.computes, routes), key=_in_order):
            groups.setdefault(routes[key], []).append(key)
        by_pattern = {pattern: converter for converter in self.converters for pattern in converter.source_patterns}
        for name, keys in groups.items():
            converter = copy.deepcopy(by_pattern[self.look_up(keys[0])[1]])
            for key in keys:
                converter.add_tensor(name, key, self.look_up(key)[1], state[key])
            try:
                values = converter.convert(name, model=self.model, config=self.model.config)
            except (RuntimeError, LookupError, ValueError):  # some of its parts are absent
                continue
            values = values[0] if isinstance(values, tuple) else values
            yield keys, {name: value[0] if isinstance(value, list) else value for name, value in values.items()}
