"""The repair of a model that a library's loader has built, which also knows where the checkpoint's keys go."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from loadguard.core.dtype_lock import DefaultDtypeLock
from loadguard.core.keys import Levels, rematch, rerouted
from loadguard.core.loading import forward_check
from loadguard.core.loading.loader_call import LoaderCall, log
from loadguard.core.loading.rebuild import build_twin, recipes_from
from loadguard.core.loading.repair import LEAVE_EMPTY, Policy, Repair
from loadguard.core.model import markers
from loadguard.core.model.fill import device_finder, fill
from loadguard.core.model.slots import SAVED, Slot, all_modules, slots
from loadguard.core.model.unfilled import unfilled_slots
from loadguard.core.tensors import plain_torch, same_values
from loadguard.report import Finding, LoadError


class LoaderRepair(Repair):
    def __init__(
        self,
        call: LoaderCall,
        model: nn.Module,
        policy: Policy,
        *,
        checks: Collection[Callable[[LoaderRepair], None]] = (),
        build: Callable[[], nn.Module] | None = None,
        dtype: torch.dtype | None = None,
        **options: Any,
    ) -> None:
        """`checks` may refuse the checkpoint before anything is filled. `build` makes a twin, in `dtype`."""
        twin = build and _twin_of(build, dtype or torch.get_default_dtype())
        super().__init__(model, LEAVE_EMPTY if call.is_shapes_only else policy, twin=twin, **options)
        self.call, self.checks = call, checks
        self.names = {slot.name: slot for slot in self.before if slot.kind in SAVED}
        self.was_built_on_meta = any(slot.tensor is not None for slot in self.names.values())
        self.routes: dict[str, str] = {}  # key -> name, as far as the checkpoint's keys are known
        self.rename: Callable[[str], str] = str  # the library's own renaming of keys
        self.is_whole = False
        with plain_torch():
            for slot in self.before if call.skipped_init else ():
                markers.notice_spread(slot.now().tensor)
            # A module that is kept in a list is in no checkpoint. Its first forward restores it, or raises.
            for module in self.in_closures.modules if call.repairs_tensors else ():
                forward_check.watch(module, unfilled_slots(module, slots(module)))
        call.repairs.append(self)

    def finish(self, **options: Any) -> list[Slot]:
        if self.is_whole:
            return []
        for check in self.checks:
            check(self)
        if not self.call.repairs_tensors:
            return []
        self.ties.restore_kept_apart()
        self._recompute_integers()
        left = super().finish(**options)
        self.is_whole = not left
        return left

    def place(self, device_map: Mapping[str, Any]) -> None:
        """The loader has only now worked out its device map."""
        self.device_map = device_map

    def _recompute_integers(self) -> None:
        """NaN tells which floats were computed from a skipped initialiser. Nothing tells which integers were."""
        if Tensor in self.call.skipped_init and self.twin and self.call.is_recorded:
            unsaved = [slot.now() for slot in self.before if slot.kind not in SAVED]
            integers = [slot for slot in unsaved if not (slot.tensor.is_meta or slot.tensor.is_floating_point())]
            copies = {slot.name: slot.tensor.clone() for slot in integers}
            recipes = recipes_from(self.twin(), integers, draws=True) if integers else []
            repairs = fill(recipes, device_finder(unsaved))
            now = {slot.name: slot.now().tensor for slot in integers}
            log(self.model, [repair for repair in repairs if not same_values(copies[repair.name], now[repair.name])])

    def saved_now(self) -> Iterator[tuple[str, Tensor]]:
        return ((name, tensor) for name, slot in self.names.items() if (tensor := slot.current()) is not None)

    def add_routes(self, routes: Mapping[str, str], rename: Callable[[str], str]) -> None:
        self.routes.update(routes)
        self.rename = rename

    def fit_keys(self, state: Any, levels: Callable[[], Levels]) -> Any:
        """Fit the keys of one file or state dict to the model, in place, for a loader that takes keys as they are."""
        routes = self.routes
        if strays := [key for key in state if key not in self.names and key not in routes]:
            taken = {*routes.values(), *(key for key in state if key in self.names)}
            pairs = rematch(strays, self.names.keys() - taken, taken, levels())
            pairs = {key: name for key, name in pairs.items() if fits(state[key], self.names[name].current())}
            log(self.model, rerouted(pairs))
            routes.update(pairs)
        routes.update({key: key for key in state if key in self.names})
        for key in [key for key in state if routes.get(key, key) != key]:
            state[routes[key]] = state.pop(key)
        # Loaders count a tied name without a key as missing. A later shard may still bring a value of its own.
        state.update(self.ties.with_every_name(state, set(routes.values())))
        return state

    def require_match(self, keys: Collection[str]) -> None:
        """A checkpoint of which no key fits would give a random model."""
        if keys and self.names and not self.routes and not self._renames_keys_itself():
            example = next(iter(self.names))
            cause = f"no key of the checkpoint names a tensor of the model, which has names like {example}"
            remedy = "Check that the checkpoint is for this class, or rename its keys."
            raise LoadError(Finding("unmatched", key, cause, remedy, self.where) for key in keys)

    def _renames_keys_itself(self) -> bool:
        """The loaders for a model with real weights run its hooks and overrides, which may take any keys."""
        return not self.was_built_on_meta and any(map(reads_keys_itself, all_modules(self.model)))


def reads_keys_itself(module: nn.Module) -> bool:
    return bool(module._load_state_dict_pre_hooks) or not module._load_from_state_dict.__module__.startswith("torch.")


def fits(value: Any, tensor: Any) -> bool:
    """Whether a renamed key may go to `tensor`. An old head of another size is skipped, as it is without us."""
    is_comparable = isinstance(value, Tensor) and type(tensor) in (Tensor, nn.Parameter)
    return not is_comparable or value.shape == tensor.shape or (value.shape == (1,) and tensor.dim() == 0)


def _twin_of(build: Callable[[], nn.Module], dtype: torch.dtype) -> Callable[[], list[Slot]]:
    def in_dtype() -> list[Slot]:
        torch._C._set_default_dtype(dtype)  # as the loader did for the first build
        try:
            return slots(build_twin(build))
        except (RuntimeError, TypeError, ValueError):  # it cannot be built on meta, so the slots are reported
            return []

    return lambda: DefaultDtypeLock(restores=True).around(in_dtype)
