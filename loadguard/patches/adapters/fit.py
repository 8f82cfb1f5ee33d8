"""Which tensors of a model are one adapter's, and whether the keys that peft has made of a file fill them."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping
from typing import Any

from torch import nn

from loadguard.core.keys import rematch, saved_key
from loadguard.core.model.slots import PARAMETER, SAVED, modules, slots
from loadguard.core.unknown_wrappers import common_prefixes
from loadguard.patches.transformers.library import levels
from loadguard.report import Finding

_TOGETHER = ({"lora_A", "lora_B", "lora_magnitude_vector"}, {"lora_embedding_A", "lora_embedding_B"})
_REMEDY = "Check that the adapter is for this model, and that its file is complete."


class AdapterFit:
    def __init__(self, model: nn.Module, name: str) -> None:
        self.model, self.name = model, name
        self.slots = {saved_key(slot.name): slot for slot in slots(model, attributes=False) if slot.kind in SAVED}
        # Each of peft's layers keeps its tensors in dicts, by the name of the adapter.
        layers = {saved_key(prefix + "_")[:-1] for prefix, module in modules(model) if _is_pefts(module)}
        parts = ((key, self.split(key)) for key in self.slots)
        self.own = {key: part for key, part in parts if part and part[0] in layers}

    def split(self, key: str) -> tuple[str, str] | None:
        """(the prefix of its layer, the kind of tensor), for a key that has the adapter's name in it."""
        segments = key.split(".")
        at = next((at for at in (-2, -1, -3) if len(segments) > -at and segments[at] == self.name), None)
        return None if at is None else ("".join(f"{s}." for s in segments[: at - 1]), segments[at - 1])

    def pairs(self, keys: Collection[str]) -> dict[str, str]:
        """key -> name, for the keys that name nothing and provably belong to a tensor that has none."""
        strays = {key for key in keys if key not in self.slots}
        vacant = self.own.keys() - keys
        if not (strays and vacant):
            return {}
        found = rematch(strays, vacant, set(keys) - strays, levels(self.model))
        if found or len(vacant) < len(self.own):
            return found
        return self._under_another_prefix(strays, vacant) or self._without_own_name(strays, vacant)

    def _under_another_prefix(self, strays: set[str], vacant: set[str]) -> dict[str, str]:
        """An adapter that was wrapped once more or once less, so that all of one prefix is within the other."""
        # Later peft puts the adapter's name only into the keys that it knows.
        keys = {self._as_saved(key): key for key in (*filter(self.split, strays), *self.unused(strays))}
        names = {self._as_saved(name): name for name in vacant}
        for old in ("", *common_prefixes(keys)):
            for new in ("", *common_prefixes(names)):
                short, long = sorted((old.split("."), new.split(".")), key=len)
                remaining = iter(long)
                if all(segment in remaining for segment in short):
                    found = {key: new + saved[len(old) :] for saved, key in keys.items()}
                    if set(found.values()) == names.keys() and len(names) == len(vacant):
                        return {key: names[saved] for key, saved in found.items()}
        return {}

    def _without_own_name(self, strays: set[str], vacant: set[str]) -> dict[str, str]:
        """Before 0.18 peft cut the adapter's name out of its keys wherever a segment began with it."""
        keys, names = ({self._as_saved(key): key for key in each} for each in (strays, vacant))
        example = min(names)
        for cut in {f".{segment[:end]}" for segment in example.split(".") for end in range(1, len(segment) + 1)}:
            if example.replace(cut, "") in keys:
                found = {
                    keys[short]: name for saved, name in names.items() if (short := saved.replace(cut, "")) in keys
                }
                if len(found) == len(names):
                    return found
        return {}

    def _as_saved(self, key: str) -> str:
        return ".".join(segment for segment in key.split(".") if segment != self.name)

    def unused(self, keys: Iterable[str]) -> list[str]:
        """Those that are an adapter's. A file may also hold layers of the base, or state that only training needs."""
        kinds = {kind for _, kind in self.own.values()}.union(*_TOGETHER) - {"modules_to_save"}
        kinds |= {"lora_down", "lora_up"}  # as other trainers call them
        return [key for key in keys if key not in self.slots and not kinds.isdisjoint(key.split("."))]

    def missing(self, filled: Collection[str]) -> list[str]:
        """Some methods share a tensor among layers or save none for it, so only kinds that the file has count."""
        kinds = {kind for name, (_, kind) in self.own.items() if name in filled}
        kinds = kinds.union(*(group for group in _TOGETHER if group & kinds))
        supplied = {id(self.slots[name].tensor) for name in filled if name in self.slots}
        found = []
        for name, (_, kind) in self.own.items():
            slot = self.slots[name]
            if (kind in kinds or not kinds) and slot.kind == PARAMETER and id(slot.tensor) not in supplied:
                found.append(name)
        return found

    def without_effect(self, missing: list[str], filled: Collection[str]) -> set[str]:
        """Those that are zero in effect as they are built: a layer that got nothing, and the bias of one."""
        layers = {self.own[name][0] for name in filled if name in self.own}
        return {name for name in missing if layers and (self.own[name][0] not in layers or name.endswith(".bias"))}

    def findings(self, missing: list[str], unused: list[str], where: str) -> list[Finding]:
        """They are named as in the adapter's file, since that is what people can look at and allow."""
        lacking = "part of the adapter by its config, but not in its file"
        found = [Finding("unmatched", self._as_saved(name), lacking, _REMEDY, where) for name in missing]
        stray = "in the adapter's file, but it reaches no layer of the model"
        found += [Finding("unmatched", self._as_saved(key), stray, _REMEDY, where) for key in unused]
        return found

    def resized(self, state: Mapping[str, Any]) -> dict[str, Any]:
        held = ((key, value, self.slots[key].tensor) for key, value in state.items() if key in self.own)
        plain = ((key, value, tensor) for key, value, tensor in held if type(tensor) is nn.Parameter and tensor.numel())
        return {key: value for key, value, tensor in plain if getattr(value, "shape", tensor.shape) != tensor.shape}


def _is_pefts(module: nn.Module) -> bool:
    return any(base.__module__.startswith("peft.") for base in type(module).__mro__)
