"""Send every key of a checkpoint to its own tensor in a transformers 4 `from_pretrained`."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from torch import nn

from loadguard.catalogue import behaviours
from loadguard.core import per_thread
from loadguard.core.damaged_files import safetensors_keys
from loadguard.core.keys import rerouted
from loadguard.core.loading import loader_call
from loadguard.core.model.fill import give_memory
from loadguard.core.model.slots import Slot
from loadguard.core.tensors import CPU
from loadguard.gates import holds, is_on
from loadguard.patches.arguments import Function, Kwargs
from loadguard.patches.transformers import library
from loadguard.patches.transformers.conversions import renaming_in_4
from loadguard.patches.transformers.repair import PretrainedRepair


class _Settled(str):
    """A key whose tensor is decided.

    The loader renames keys and guesses the kind of checkpoint in the middle of one long function that differs in every
    release. It always does so with these two string methods, so the key itself is the one place to say no.
    """

    prefix: str
    has_base: bool

    def replace(self, *args: Any, **kwargs: Any) -> str:
        return self

    def startswith(self, prefix: Any, *args: Any) -> bool:
        return self.has_base if prefix == self.prefix and prefix else super().startswith(prefix, *args)


def load(repair: PretrainedRepair, wrapped: Function, call: Kwargs) -> Any:
    """Note where the keys go, which other patches rely on. If this one is on, send them where they belong."""
    if (keys := _keys_at_hand(call)) is not None:
        return _load(repair, wrapped, call, keys)
    # The loader is about to read the same pickle for its keys, and is given this result.
    place = (library.modeling_utils(), "load_state_dict")
    read, shapes = (
        per_thread.current(place),
        library.read_file(library.files_of(call)[0], call, map_location="meta"),
    )
    with per_thread.replaced_in_this_thread(
        {place: lambda *a, **k: dict(shapes) if k.get("map_location") == "meta" else read(*a, **k)}
    ):
        return _load(repair, wrapped, call, list(shapes))


def _keys_at_hand(call: Kwargs) -> list[str] | None:
    if "loaded_keys" in call:
        return list(call["loaded_keys"])
    if call.get("sharded_metadata") is not None:
        return list(call["sharded_metadata"]["all_checkpoint_keys"])
    if call["state_dict"] is not None:
        return list(call["state_dict"])
    file = library.files_of(call)[0]
    return safetensors_keys(file) if file.endswith(".safetensors") else None


def _drops_weight_norm(call: Kwargs) -> bool:
    """Before 4.45 only a hook of torch's renames `weight_g`, and the loader for meta models does not run hooks."""
    return bool(call.get("low_cpu_mem_usage")) and holds(behaviours.RENAMES_WEIGHT_NORM_IN_A_HOOK)


def _stock_routes(renamed: Mapping[str, str], names: Mapping[str, Any], model: Any) -> dict[str, str]:
    prefix = model.base_model_prefix
    has_prefix = bool(prefix) and any(name.startswith(prefix) for name in renamed.values())
    if prefix and hasattr(model, prefix) and not has_prefix:
        renamed = {key: f"{prefix}.{name}" for key, name in renamed.items()}
    elif has_prefix and not hasattr(model, prefix):
        renamed = {key: name[len(prefix) + 1 :] for key, name in renamed.items() if name.startswith(f"{prefix}.")}
    return {key: name for key, name in renamed.items() if name in names}


def _load(repair: PretrainedRepair, wrapped: Function, call: Kwargs, keys: list[str]) -> Any:
    model, names = call["model"], repair.names
    rename = renaming_in_4(model, call.get("key_mapping"))
    stock = _stock_routes({key: rename(key) for key in keys}, names, model)
    if _drops_weight_norm(call):
        stock = {key: name for key, name in stock.items() if not key.endswith(("weight_g", "weight_v"))}
    if _drops_weight_norm(call) if call.get("low_cpu_mem_usage") else holds(behaviours.RENAMES_KEYS_IN_PLACE):
        # A model with the old weight_norm has these very names, and they are left alone.
        as_saved = _stock_routes({key: key for key in keys}, names, model)
        stems = {key: key[:-2] for key in as_saved if key.endswith(("weight_g", "weight_v"))}
        stock |= {key: as_saved[key] for key, stem in stems.items() if rename(stem) == stem}
    if not is_on("pretrained-keys-4"):
        repair.add_routes(keys, stock, rename)
        return wrapped(**call)
    routes = repair.route(keys, names, rename, lambda: library.levels(model))
    changed = {key: name for key, name in routes.items() if stock.get(key) != name}
    unused = [key for key in keys if key not in routes]
    is_right = not (changed or _trips_over(unused, names, call) or _mistakes_the_model(names, call))
    repair.add_routes(keys, stock if is_right else routes, rename)
    repair.require_match()
    _give_scalars_memory([slot for slot in names.values() if slot.tensor is not None], set(repair.routes.values()))
    if is_right:
        return wrapped(**call)
    loader_call.log(model, rerouted(changed))
    return _load_settled(wrapped, call, keys, routes, model)


def _trips_over(unused: list[str], names: Mapping[str, Any], call: Kwargs) -> bool:
    """Whether the loader would mishandle the keys that have no tensor."""
    # It drops a base model's tensor along with the head's key of the same name, and looks each key up in a disk map.
    shadows = "loaded_keys" not in call and any(key in names for key in unused)
    return shadows or bool(unused and _looks_up_every_key(call))


def _mistakes_the_model(names: Mapping[str, Any], call: Kwargs) -> bool:
    """Before 4.50, a name that merely starts with the prefix makes a base model pass for one with a head."""
    prefix = call["model"].base_model_prefix
    is_base = bool(prefix) and not hasattr(call["model"], prefix)
    return "loaded_keys" in call and is_base and any(name.startswith(prefix) for name in names)


def _looks_up_every_key(call: Kwargs) -> bool:
    device_map = call.get("device_map") or {}
    return "disk" in device_map.values() and "" not in device_map and holds(behaviours.LOOKS_UP_UNUSED_KEYS_ON_DISK)


def _give_scalars_memory(on_meta: list[Slot], loaded: set[str]) -> None:
    """Up to 4.50 the loader cannot allocate a tensor with no dimensions."""
    scalars = [slot for slot in on_meta if slot.tensor.dim() == 0]
    supplied = {id(slot.tensor) for slot in scalars if slot.name in loaded and not library.awaits_broadcast()}
    give_memory([slot for slot in scalars if id(slot.tensor) not in supplied], CPU)


def _load_settled(wrapped: Function, call: Kwargs, keys: list[str], routes: dict[str, str], model: nn.Module) -> Any:
    module = library.modeling_utils()
    taken = set(routes.values())
    # A key with no tensor stays unexpected, even if a tensor that belongs to another key has its name.
    targets = {key: routes.get(key) or (f"{key} (unused)" if key in taken else key) for key in keys}
    renames_itself = "loaded_keys" not in call  # since 4.50 there is a mapping, and files are read by key

    def settled(key: str) -> str:
        result = _Settled(key if renames_itself else targets.get(key, key))
        result.prefix, result.has_base = model.base_model_prefix, hasattr(model, model.base_model_prefix)
        return result

    def settle_all(state: Mapping[str, Any]) -> dict[str, Any]:
        return {settled(key): value for key, value in state.items()}

    call = dict(call)
    if _looks_up_every_key(call):
        call["device_map"] = {**{targets[key]: "cpu" for key in keys if key not in routes}, **call["device_map"]}
    if call["state_dict"] is not None:
        call["state_dict"] = settle_all(call["state_dict"])
    if not renames_itself:
        call["loaded_keys"] = [settled(key) for key in keys]
    if (index := call.get("sharded_metadata")) is not None:
        weight_map = settle_all(index["weight_map"])
        call["sharded_metadata"] = {**index, "weight_map": weight_map, "all_checkpoint_keys": list(weight_map)}
    read = per_thread.current((module, "load_state_dict"))
    replacements: dict[per_thread.Place, Any] = {(module, "load_state_dict"): lambda *a, **k: settle_all(read(*a, **k))}
    if renames_itself:
        replacements[module.PreTrainedModel, "_get_key_renaming_mapping"] = lambda *a, **k: dict(targets)
    with per_thread.replaced_in_this_thread(replacements):
        loaded_model, missing, unexpected, mismatched, offload_index, *rest = wrapped(**call)
    if offload_index and not renames_itself:
        key_of = {name: key for key, name in routes.items()}
        offload_index = {
            str(name): {**entry, "weight_name": key_of.get(name, name)} for name, entry in offload_index.items()
        }
    return loaded_model, list(map(str, missing)), list(map(str, unexpected)), mismatched, offload_index, *rest
