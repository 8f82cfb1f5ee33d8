"""Send every key of a checkpoint to its own tensor in a transformers 5 `from_pretrained`."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Collection
from typing import Any

from loadguard.catalogue.behaviours import UNDOES_A_RENAMING_TO_NOWHERE
from loadguard.core import per_thread
from loadguard.core.damaged_files import safetensors_keys
from loadguard.core.keys import rerouted
from loadguard.core.loading import loader_call
from loadguard.gates import holds
from loadguard.patches.arguments import Args, Function, Kwargs, named
from loadguard.patches.transformers import library
from loadguard.patches.transformers.repair import PretrainedRepair


def routed(repair: PretrainedRepair, call: Kwargs) -> contextlib.AbstractContextManager[None]:
    keys = call["state_dict"].keys()
    router = _Router(repair, keys, call["load_config"].weight_mapping)
    repair.add_routes(keys, router.routes, router.rename)
    repair.require_match()
    loader_call.log(repair.model, rerouted(router.changed))
    return router.in_use()


def disk_offload(wrapped: Function, _: None, args: Args, kwargs: Kwargs) -> Any:
    """The index of offloaded weights is made before the checkpoint is read, and must agree with it."""
    running = loader_call.current()
    call = named(wrapped, args, kwargs)
    files = [file for file in library.files_of(call) if file.endswith(".safetensors")]
    if running is None or not running.is_reading or not files:
        return wrapped(*args, **kwargs)
    keys = [key for file in files for key in safetensors_keys(file)]
    with _Router(running.repairs[0], keys, call.get("weight_mapping")).in_use():
        return wrapped(*args, **kwargs)


class _Router:
    """Answers `rename_source_key` with the whole checkpoint in view. That function sees one key at a time."""

    def __init__(self, repair: PretrainedRepair, keys: Collection[str], transforms: list[Any] | None) -> None:
        core, model = sys.modules["transformers.core_model_loading"], repair.model
        self.place = (core, "rename_source_key")
        self.stock = per_thread.current(self.place)
        renamings = [t for t in transforms or () if isinstance(t, core.WeightRenaming)]
        converters = [t for t in transforms or () if isinstance(t, core.WeightConverter)]
        has_other_keys = model._state_dict_hooks or any(key.endswith("_extra_state") for key in keys)
        self.names = model.state_dict().keys() if has_other_keys else repair.names
        self.renamed: dict[str, tuple[str, str | None]] = {}  # key -> name, the converter's pattern

        stock, renamed = self.stock, self.renamed  # a closure over `self` would wait for the cycle collector

        def rename(key: str) -> str:
            if key not in renamed:
                renamed[key] = stock(key, renamings, converters)
            return renamed[key][0]

        self.rename = rename
        # Some renamings depend on the keys that came before.
        is_stateful = any(type(t).__name__ not in ("WeightRenaming", "PrefixChange") for t in renamings)
        ordered = sorted(keys, key=core.dot_natural_key) if is_stateful else list(keys)
        self.prefix = model.base_model_prefix
        self.routes = repair.route(
            ordered, self.names, rename, lambda: library.levels(model), lambda key: renamed[key][1] is not None
        )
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
        return is_undone and holds(UNDOES_A_RENAMING_TO_NOWHERE)

    def _stock_name(self, key: str) -> str:
        name = self.renamed[key][0]
        if name.startswith(self.prefix) and name[len(self.prefix) + 1 :] in self.names:
            return name[len(self.prefix) + 1 :]
        return f"{self.prefix}.{name}" if f"{self.prefix}.{name}" in self.names else name

    def in_use(self) -> contextlib.AbstractContextManager[None]:
        return per_thread.replaced_in_this_thread({self.place: self._rename_source_key})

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
