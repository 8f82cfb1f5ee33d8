"""Settling the account of a load: use the keys that need a load hook or are scales, and refuse a partial fit."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn

from loadguard.core import scales
from loadguard.core.keys import WRAPPERS
from loadguard.core.loading import partial_fit
from loadguard.core.loading.account import Account
from loadguard.core.loading.loader_call import LoaderCall, log
from loadguard.core.model.body import body_among
from loadguard.core.model.fill import device_finder
from loadguard.core.model.slots import PARAMETER, SAVED, Slot, modules, slots
from loadguard.core.saved_tensors import SavedTensors, entry_of
from loadguard.core.tensors import like, memory_of, plain_torch
from loadguard.refusal import allowed_patterns, is_named, refuse
from loadguard.report import Finding


def reads_keys_itself(module: nn.Module) -> bool:
    return bool(module._load_state_dict_pre_hooks) or not module._load_from_state_dict.__module__.startswith("torch.")


class Accounting:
    def __init__(
        self,
        model: nn.Module,
        saved: SavedTensors,
        routes: Mapping[str, str],
        unused: Collection[str],
        missing: Collection[str],
        where: str,
        rename: Callable[[str], str] = str,
        resized: Collection[str] = (),
    ) -> None:
        self.model, self.saved, self.routes, self.where = model, saved, dict(routes), where
        self.unused, self.missing, self.resized = list(unused), set(missing), set(resized)
        held = slots(model, attributes=False) if unused or missing or resized else []
        self.slots = {slot.name: slot for slot in held if slot.kind in SAVED}
        with plain_torch():
            filled = (slot.tensor for name, slot in self.slots.items() if name not in self.missing)
            shared = {memory_of(tensor) or id(tensor) for tensor in filled} if missing else set()
            known = ((name, self.slots[name].tensor) for name in missing if name in self.slots)
            self.missing = {name for name, tensor in known if (memory_of(tensor) or id(tensor)) not in shared}
        was_read = bool(unused or saved.files)
        self.is_untouched = was_read and bool(missing) and not routes and len(self.missing) == len(self.slots)
        self.base, self.paths = "", {key: rename(key) for key in unused}
        self._shift_paths(rename)

    def _shift_paths(self, rename: Callable[[str], str]) -> None:
        """Where each unused key would be in the model, if it has gained or lost a prefix as the used ones have."""
        prefix = getattr(type(self.model), "base_model_prefix", None)
        if not (self.missing and self.unused and isinstance(prefix, str)):
            return
        self.base = prefix if prefix in self.model._modules else ""
        example = next(iter(self.routes), None)
        before, after = (rename(example).split("."), self.routes[example].split(".")) if example else ([], [])
        while before and after and before[-1] == after[-1]:
            del before[-1], after[-1]
        old, new = ("".join(f"{segment}." for segment in path) for path in (before, after))
        if {*before, *after} <= {prefix, *WRAPPERS}:
            self.paths = {k: new + p[len(old) :] if p.startswith(old) else f"(head).{p}" for k, p in self.paths.items()}

    def run_load_hooks(self, call: LoaderCall, device_map: Any) -> None:
        """The loaders for meta models skip the hooks with which a module converts the keys of its older versions."""
        if not (self.missing and self.unused):
            return
        hooked: list[str] = []
        for prefix, module in modules(self.model):
            if reads_keys_itself(module) and not (hooked and prefix.startswith(hooked[-1])):
                hooked.append(prefix)
        outermost = set(hooked)
        lacking, offered = _by_module(self.missing, str, outermost), _by_module(self.unused, self.paths.get, outermost)
        due = [prefix for prefix in hooked if prefix in lacking and prefix in offered]
        values = self.saved.values([key for prefix in due for key in offered[prefix]]) if due else {}
        used: set[str] = set()
        for prefix in due:
            keys = {self.paths[key][len(prefix) :]: key for key in offered[prefix] if key in values}
            state = {name: values[key] for name, key in keys.items()}
            left = self._offer(call, prefix, state, lacking[prefix], device_map)
            used.update(key for name, key in keys.items() if name not in left)
        self.unused = [key for key in self.unused if key not in used]

    def _offer(
        self, call: LoaderCall, prefix: str, state: dict[str, Tensor], names: list[str], device_map: Any
    ) -> Collection[str]:
        """Returns the keys that the module has not taken."""
        module, assign = self.model.get_submodule(prefix[:-1]), any(self.slots[n].tensor.is_meta for n in names)
        try:
            result = call.reading(module.load_state_dict, dict(state), strict=False, assign=assign)
        except KeyError:  # the hook wants a key that has found its tensor
            return state
        still_missing = set(result.missing_keys)
        filled = [self.slots[name] for name in names if name[len(prefix) :] not in still_missing]
        with plain_torch():
            device_of = device_finder(self.slots.values(), device_map)
            for old in filled if assign else ():
                old.put(like(old.tensor, old.current().detach().to(device_of(old), old.tensor.dtype)))
        self.missing -= {slot.name for slot in filled}
        self.is_untouched &= not filled
        log(self.model, [Finding("renamed", slot.name, "filled by its module's load hook") for slot in filled])
        return set(result.unexpected_keys) if filled else state

    def apply_scales(self, built: Mapping[str, Slot]) -> None:
        """`built` has the meta tensors that the constructor made, whose dtype a loader may not keep."""
        found = scales.unused_scales(self.unused, self.saved.entry)
        cast = {
            each.key: (each, slot.tensor, dtype)
            for each in found
            if (slot := self.slots.get(self.routes.get(each.key, ""))) and (dtype := self._float_dtype(slot, built))
        }
        certain = [each for each, tensor, _ in cast.values() if each.is_certain and self._holds_codes(each.key, tensor)]
        factors = self.saved.values([each.scales[0] for each in certain]) if certain else {}
        refuse(scales.lost((each for each, _, _ in cast.values() if each.scales[0] not in factors), self.where))
        due = {id(entry[1]): entry for entry in cast.values() if entry[0].scales[0] in factors}  # a tie once
        with plain_torch():
            for each, tensor, dtype in due.values():
                tensor.data = scales.decoded(tensor, factors[each.scales[0]], dtype)
        self.unused = [key for key in self.unused if key not in factors]
        log(self.model, [scales.applied(each) for each, _, _ in due.values()])

    def _float_dtype(self, slot: Slot, built: Mapping[str, Slot]) -> torch.dtype | None:
        """That of a weight that the model computes with as it is. None if a quantized layer decodes it itself."""
        first = built[slot.name].tensor if slot.name in built else None
        others = (other.tensor for other in self.slots.values()) if first is None else [first]
        dtypes = (tensor.dtype for tensor in chain([slot.tensor], others))
        return next(filter(scales.holds_floats, dtypes), None) if slot.tensor.is_floating_point() else None

    def _holds_codes(self, key: str, tensor: Tensor) -> bool:
        """Not if they were fused with others, sharded or sent to disk."""
        entry = self.saved.entry(key)
        return type(tensor) is nn.Parameter and not tensor.is_meta and entry is not None and entry.shape == tensor.shape

    def refuse_partial_fit(
        self, *, is_only_checkpoint: bool = True, of_saved_class: Callable[[], Collection[str]] = tuple
    ) -> None:
        """`of_saved_class` gives the keys that are in order for another class, which has saved the checkpoint."""
        if self.is_untouched and is_only_checkpoint:
            return refuse_no_match(self.unused, self.slots, self.where)
        if not self.unused:
            return
        patterns = allowed_patterns()
        keys = [key for key in self.unused if not is_named(key, patterns)]
        entries = ((key, self.saved.entry(key)) for key in keys)
        body = [name for name in self._body() if not is_named(name, patterns)]
        found = self._left_by_wrappers(keys)
        if body:
            shapes = {name: shape_of(slot.tensor) for name, slot in self.slots.items()}
            missing = [partial_fit.Item(name, name, shapes[name]) for name in body]
            unused = [partial_fit.Item(key, self.paths[key], entry.shape) for key, entry in entries if entry]
            filled = {name: shape for name, shape in shapes.items() if name not in self.missing}
            misfits = partial_fit.findings(missing, unused, filled, self.base, self.where)
            if misfits and (excused := set(of_saved_class())):
                unused = [item for item in unused if item.label not in excused]
                misfits = partial_fit.findings(missing, unused, filled, self.base, self.where)
            found += misfits
        refuse(found)

    def _left_by_wrappers(self, unused: list[str]) -> list[Finding]:
        """A layer that was saved inside its adapter is only the base of what the saved model computed."""
        wrapped = (key.partition(".base_layer.") for key, name in self.routes.items() if ".base_layer." not in name)
        adapted = {f"{module}." for module, found, _ in wrapped if found}
        cause = "part of an adapter that was saved around its layer, and the model has no such adapter"
        remedy = "Merge the adapter before you save, or add it to the model first."
        left = _by_module(unused, str, adapted).values() if adapted else ()
        return [Finding("unmatched", key, cause, remedy, self.where) for keys in left for key in keys]

    def _body(self) -> list[str]:
        body = body_among(self.model, self.missing)
        return [name for name in self.slots if name in body]

    def account(self) -> Account:
        self.missing |= self.resized
        drawn = [name for name, slot in self.slots.items() if name in self.missing and slot.kind == PARAMETER]
        body = set(self._body())
        renamed = {key: name for key, name in self.routes.items() if key != name}
        return Account(renamed, tuple(self.unused), tuple(drawn), tuple(name for name in drawn if name not in body))


def refuse_no_match(keys: Collection[str], names: Collection[str], where: str) -> None:
    remedy = "Check that the checkpoint is for this class, or rename its keys."
    cause = f"no key of the checkpoint names a tensor of the model, which has names like {next(iter(names))}"
    found = [Finding("unmatched", key, cause, remedy, where) for key in keys]
    refuse(
        found or [Finding("damaged", name, "the checkpoint holds no tensor", "Save it again.", where) for name in names]
    )


def refuse_placeholders(
    saved: SavedTensors, routes: Mapping[str, str], tensors: Mapping[str, Tensor], where: str, like: Exception | None
) -> None:
    cause = "an empty placeholder in the checkpoint, as in a model that was saved under ZeRO-3"
    remedy = "Gather the weights before you save, or convert the checkpoint with DeepSpeed's zero_to_fp32.py."
    entries = ((name, saved.entry(key)) for key, name in routes.items() if name in tensors)
    empty = [name for name, entry in entries if entry and entry.shape == (0,) and 0 not in shape_of(tensors[name])]
    refuse((Finding("damaged", name, cause, remedy, where) for name in dict.fromkeys(empty)), like=like)


def shape_of(tensor: Tensor) -> tuple[int, ...]:
    entry = entry_of(tensor)
    return tuple(getattr(tensor, "ds_shape", entry.shape if entry else ()))  # ZeRO-3 leaves no elements in place


def _by_module(labels: Collection[str], path_of: Any, prefixes: set[str]) -> dict[str, list[str]]:
    """The labels whose paths lie under each of the `prefixes`, of which none starts with another."""
    lengths = {len(prefix) for prefix in prefixes}
    found: dict[str, list[str]] = {}
    for label in labels:
        path = path_of(label)
        if (prefix := next((path[:n] for n in lengths if path[:n] in prefixes), None)) is not None:
            found.setdefault(prefix, []).append(label)
    return found
