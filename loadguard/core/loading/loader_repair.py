"""The repair of a model that a library's loader has built, which also knows where the checkpoint's keys go."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from loadguard.core import unknown_wrappers
from loadguard.core.dtype_lock import DefaultDtypeLock
from loadguard.core.keys import Levels, rematch, rerouted, route
from loadguard.core.loading import account, accounting, forward_check
from loadguard.core.loading.loader_call import LoaderCall, log
from loadguard.core.loading.rebuild import build_twin, recipes_from
from loadguard.core.loading.repair import LEAVE_EMPTY, Policy, Repair
from loadguard.core.model import markers
from loadguard.core.model.body import body_among
from loadguard.core.model.fill import device_finder, fill
from loadguard.core.model.slots import SAVED, Slot, all_modules, slots
from loadguard.core.model.unfilled import unfilled_slots
from loadguard.core.tensors import plain_torch, same_values
from loadguard.gates import is_on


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
        twin = build and twin_of(build, dtype or torch.get_default_dtype())
        super().__init__(model, LEAVE_EMPTY if call.is_shapes_only else policy, twin=twin, **options)
        self.call, self.checks = call, checks
        self.names = {slot.name: slot for slot in self.before if slot.kind in SAVED}
        self.was_built_on_meta = any(slot.tensor is not None for slot in self.names.values())
        self.keys: dict[str, None] = {}  # of the checkpoint, as far as they are known
        self.routes: dict[str, str] = {}  # key -> name
        self.resized: Collection[str] = ()  # the names whose saved tensor has another shape
        self.is_quantized = False  # a quantizer reads the keys, in a way of its own
        self.is_only_checkpoint = True  # no other load is expected to fill the rest
        self.is_settled = False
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
        if is_on("partial-fit") and not (self.is_settled or self.call.is_shapes_only):
            self.is_settled = True
            self._settle_account()
        if not self.call.repairs_tensors:
            return []
        self.ties.restore_kept_apart()
        self._recompute_integers()
        left = super().finish(**options)
        self.is_whole = not left
        return left

    def _settle_account(self) -> None:
        unused = [key for key in self.keys if key not in self.routes]
        parts = self.call.saved, self.routes, unused, self.find_missing(), self.where, self.rename, self.resized
        books = accounting.Accounting(self.model, *parts)
        if not self.is_quantized:
            books.run_load_hooks(self.call, self.device_map)
            if "float8" not in str(self.call.options.get("dtype") or self.call.options.get("torch_dtype")):
                books.apply_scales(self.names)
            books.refuse_partial_fit(
                is_only_checkpoint=self.is_only_checkpoint, of_saved_class=self.keys_of_saved_class
            )
        if self.is_only_checkpoint:
            account.keep(self.model, books.account())

    def keys_of_saved_class(self) -> Collection[str]:
        return ()

    def find_missing(self) -> set[str]:
        """The saved tensors that no key has filled."""
        unrouted = self.names.keys() - self.routes.values()
        with plain_torch():
            if self.was_built_on_meta or not self.keys:
                return {slot.name for slot in unfilled_slots(self.model, [self.names[n].now() for n in unrouted])}
        return unrouted

    def refuse_placeholders(self, like: Exception | None = None) -> None:
        if is_on("partial-fit") and not self.is_quantized:
            accounting.refuse_placeholders(self.call.saved, self.routes, dict(self.saved_now()), self.where, like)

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

    def route(
        self, keys: Collection[str], names: Collection[str], rename: Callable[[str], str], *rest: Any
    ) -> dict[str, str]:
        """`keys.route`, for a model that has a `base_model_prefix`, and past unknown wrappers."""
        prefix = self.model.base_model_prefix
        routes = route(keys, names, rename, prefix, *rest)
        routes = self._past_unknown_wrappers(keys, routes, lambda bare: route(bare, names, rename, prefix, *rest))
        ours = {
            key: name
            for key, name in routes.items()
            if key != name and rename(key).removeprefix(f"{prefix}.") != name.removeprefix(f"{prefix}.")
        }
        # An old head of another size stays unused, as it does without us. In the body, the library's error is due.
        heads = {*ours.values()} - body_among(self.model, ours.values())
        for key, name in ((key, name) for key, name in ours.items() if name in heads and name in self.names):
            if (entry := self.call.saved.entry(key)) and entry.shape != accounting.shape_of(self.names[name].current()):
                del routes[key]
        return routes

    def _past_unknown_wrappers(self, keys: Collection[str], routes: dict[str, str], route: Any) -> dict[str, str]:
        if len(routes) == len(keys) or not is_on("partial-fit"):
            return routes
        body = body_among(self.model, self.names.keys() - {*self.routes.values(), *routes.values()})
        body -= {name for group in self.ties.groups for name in group}  # a checkpoint has any one of these
        return unknown_wrappers.reroute(keys, routes, self.names, body, route) if body else routes

    def add_routes(self, keys: Collection[str], routes: Mapping[str, str], rename: Callable[[str], str]) -> None:
        self.keys.update(dict.fromkeys(keys))
        self.routes.update(routes)
        self.rename = rename

    def fit_keys(self, state: Any, levels: Callable[[], Levels]) -> Any:
        """Fit the keys of one file or state dict to the model, in place, for a loader that takes keys as they are."""
        routes = self.routes
        self.keys.update(dict.fromkeys(state))
        if strays := [key for key in state if key not in self.names and key not in routes]:
            taken = {*routes.values(), *(key for key in state if key in self.names)}
            pairs = rematch(strays, self.names.keys() - taken, taken, levels())
            known = {key: key for key in state if key in self.names} | pairs
            known = self._past_unknown_wrappers(state, known, lambda bare: {k: k for k in bare if k in self.names})
            pairs = {key: name for key, name in known.items() if key != name}
            pairs = {key: name for key, name in pairs.items() if fits(state[key], self.names[name].current())}
            log(self.model, rerouted(pairs))
            routes.update(pairs)
        routes.update({key: key for key in state if key in self.names})
        for key in [key for key in state if routes.get(key, key) != key]:
            state[routes[key]] = state.pop(key)
        # Loaders count a tied name without a key as missing. A later shard may still bring a value of its own.
        state.update(self.ties.with_every_name(state, set(routes.values())))
        return state

    def require_match(self) -> None:
        """A checkpoint of which no key fits would give a random model. Load hooks may yet take any keys."""
        is_saved = self.keys or self.call.saved.files
        if (
            is_saved
            and self.names
            and not self.routes
            and not any(map(accounting.reads_keys_itself, all_modules(self.model)))
        ):
            accounting.refuse_no_match(self.keys, self.names, self.where)
            self.is_settled = True  # it is allowed


def fits(value: Any, tensor: Any) -> bool:
    """Whether a renamed key may go to `tensor`. An old head of another size is skipped, as it is without us."""
    is_comparable = isinstance(value, Tensor) and type(tensor) in (Tensor, nn.Parameter)
    return not is_comparable or value.shape == tensor.shape or (value.shape == (1,) and tensor.dim() == 0)


def twin_of(build: Callable[[], nn.Module], dtype: torch.dtype) -> Callable[[], list[Slot]]:
    def in_dtype() -> list[Slot]:
        torch._C._set_default_dtype(dtype)  # as the loader did for the first build
        try:
            return slots(build_twin(build))
        except (RuntimeError, TypeError, ValueError):  # it cannot be built on meta, so the slots are reported
            return []

    return lambda: DefaultDtypeLock(restores=True).around(in_dtype)
