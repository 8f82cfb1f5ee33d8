"""Send every key of a checkpoint to its own tensor in a transformers 5 `from_pretrained`."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Collection
from typing import Any

from loadguard.core import load, swaps
from loadguard.core.damage import safetensors_keys
from loadguard.core.keys import rerouted, route
from loadguard.patches import _transformers
from loadguard.patches._calls import Args, Function, Kwargs, named


def convert_and_load(wrapped: Function, _: None, args: Args, kwargs: Kwargs) -> Any:
    running = load.current()
    if running is None or not running.is_reading:
        return wrapped(*args, **kwargs)
    call = named(wrapped, args, kwargs)
    model, keys = call["model"], call["state_dict"].keys()
    router = _Router(running, model, keys, call["load_config"].weight_mapping)
    running.subjects[0].routes.update(router.routes)
    running.subjects[0].require_match(keys)
    load.note_repairs(model, rerouted(router.changed))
    with router.in_use():
        return wrapped(*args, **kwargs)


def disk_offload(wrapped: Function, _: None, args: Args, kwargs: Kwargs) -> Any:
    """The index of offloaded weights is made before the checkpoint is read, and must agree with it."""
    running = load.current()
    call = named(wrapped, args, kwargs)
    files = [file for file in _transformers.files_of(call) if file.endswith(".safetensors")]
    if running is None or not running.is_reading or not files:
        return wrapped(*args, **kwargs)
    keys = [key for file in files for key in safetensors_keys(file)]
    with _Router(running, call["model"], keys, call.get("weight_mapping")).in_use():
        return wrapped(*args, **kwargs)


class _Router:
    """Answers `rename_source_key` with the whole checkpoint in view. That function sees one key at a time."""

    def __init__(self, running: load.Load, model: Any, keys: Collection[str], transforms: list[Any] | None) -> None:
        core = sys.modules["transformers.core_model_loading"]
        self.place = (core, "rename_source_key")
        self.stock = swaps.current(self.place)
        renamings = [t for t in transforms or () if isinstance(t, core.WeightRenaming)]
        converters = [t for t in transforms or () if isinstance(t, core.WeightConverter)]
        self.names = model.state_dict().keys() if model._state_dict_hooks else running.subjects[0].names
        self.renamed: dict[str, tuple[str, str | None]] = {}  # key -> name, the converter's pattern

        def rename(key: str) -> str:
            self.renamed[key] = self.stock(key, renamings, converters)
            return self.renamed[key][0]

        # Some renamings depend on the keys that came before.
        is_stateful = any(type(t).__name__ not in ("WeightRenaming", "PrefixChange") for t in renamings)
        ordered = sorted(keys, key=core.dot_natural_key) if is_stateful else list(keys)
        self.prefix = model.base_model_prefix
        self.routes = route(ordered, self.names, rename, self.prefix, lambda: _transformers.levels(model))
        self.taken = set(self.routes.values())
        self.changed = {}
        for key in ordered:
            stock_name = self._stock_name(key)
            if key not in self.routes and stock_name in self.names and stock_name not in self.taken:
                self.routes[key] = stock_name
            elif self.routes.get(key, stock_name) != stock_name and not self._stock_keeps(key, stock_name):
                self.changed[key] = self.routes[key]

    def _stock_keeps(self, key: str, stock_name: str) -> bool:
        """Since 5.3, transformers itself undoes a renaming that takes a key from its own tensor to nowhere."""
        is_undone = self.routes[key] == key and stock_name not in self.names
        return is_undone and _transformers.version_is(">=5.3")

    def _stock_name(self, key: str) -> str:
        name = self.renamed[key][0]
        if name.startswith(self.prefix) and name[len(self.prefix) + 1 :] in self.names:
            return name[len(self.prefix) + 1 :]
        return f"{self.prefix}.{name}" if f"{self.prefix}.{name}" in self.names else name

    def in_use(self) -> contextlib.AbstractContextManager[None]:
        return swaps.swapped({self.place: self._rename_source_key})

    def _rename_source_key(self, key: str, renamings: Any, converters: Any, *args: Any, **kwargs: Any) -> Any:
        if key not in self.renamed:
            return self.stock(key, renamings, converters, *args, **kwargs)
        name, pattern = self.renamed[key]
        if pattern is not None and not converters:  # asked where the key lies unconverted
            return self.stock(key, renamings, converters, *args, **kwargs)
        if key in self.routes:
            is_own = self.routes[key] == key != name
            return self.routes[key], None if is_own else pattern
        name = self._stock_name(key)
        return f"{name} (unused)" if name in self.taken else name, pattern
