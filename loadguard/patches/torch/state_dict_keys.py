"""Load the keys of a state dict that differ from the model's by wrappers, a prefix or the library's own conversions."""

from __future__ import annotations

import re
from collections import OrderedDict
from collections.abc import Collection, Mapping
from typing import Any

from torch import Tensor, nn

from loadguard.core import scales, unknown_wrappers
from loadguard.core.keys import rematch, rerouted, saved_key
from loadguard.core.loading import loader_call
from loadguard.core.loading.accounting import reads_keys_itself
from loadguard.core.loading.loader_repair import fits
from loadguard.core.model.body import body_among
from loadguard.core.model.slots import SAVED, locate, slots
from loadguard.core.tensors import plain_torch, same_values
from loadguard.gates import is_on
from loadguard.patches.arguments import Args, Function, Kwargs
from loadguard.patches.torch import file_load
from loadguard.patches.transformers import conversions
from loadguard.patches.transformers.library import levels
from loadguard.refusal import refuse
from loadguard.report import Finding, LoadError

State = Mapping[str, Any]


def load(inner: Function, model: nn.Module, args: Args, kwargs: Kwargs) -> Any:
    running = file_load.running_for(model)
    state, result = _load(inner, model, running.prepare(args[0]) if running else args[0], args[1:], kwargs)
    if running:
        running.note(state, result)
    if is_on("partial-fit") and (result.unexpected_keys or not state):
        cast = [each for each in scales.in_state(result.unexpected_keys, state) if _holds_floats(model, each.key)]
        refuse(scales.lost(cast, type(model).__name__))
        file_load.check_hub_mixin(model, state, result)
    return result


def _load(inner: Function, model: nn.Module, state: State, rest: Args, kwargs: Kwargs) -> tuple[State, Any]:
    # A strict load fails loudly, and people use it to tell a checkpoint of another model.
    unwraps = is_on("partial-fit") and not (rest[0] if rest else kwargs.get("strict", True))
    first = next(iter(state), None)
    if isinstance(first, str) and _tensor_at(model, first) is None:
        state = _renamed(model, state, [key for key in state if not _is_read_by_a_hook(model, key)], None, unwraps)
    # Hooks and overrides read keys of their own, so for the rest only torch's answer tells which found no tensor.
    try:
        result = inner(state, *rest, **kwargs)
    except LoadError:
        raise
    except RuntimeError as error:
        missing, unexpected = (_listed(kind, str(error)) for kind in ("Missing", "Unexpected"))
        if resized := re.findall(r"^\tsize mismatch for (.*): copying a param", str(error), re.MULTILINE):
            renamed = _converted(model, state, resized, _saved_tensors(model))
        else:
            renamed = _without_old_buffers(model, _renamed(model, state, unexpected, missing, False), unexpected)
        if renamed is state:
            raise
    else:
        if (renamed := _renamed(model, state, result.unexpected_keys, result.missing_keys, unwraps)) is state:
            return state, result
    return renamed, inner(renamed, *rest, **kwargs)


def _tensor_at(model: nn.Module, key: str) -> Tensor | None:
    module, name = locate(model, key)
    tables = () if module is None else (module._parameters, module._buffers)
    return next((table[name] for table in tables if name in table), None)


def _holds_floats(model: nn.Module, key: str) -> bool:
    return type(tensor := _tensor_at(model, key)) in (Tensor, nn.Parameter) and scales.holds_floats(tensor.dtype)  # type: ignore[union-attr]


def _saved_tensors(model: nn.Module) -> dict[str, Tensor]:
    return {saved_key(slot.name): slot.tensor for slot in slots(model, attributes=False) if slot.kind in SAVED}


def _is_read_by_a_hook(model: nn.Module, key: Any) -> bool:
    """torch shows a key only to the modules along its path."""
    module: Any = model
    for step in key.split(".") if isinstance(key, str) else ():
        if reads_keys_itself(module):
            return True
        if step not in module._modules or (module := module._modules[step]) is None:
            return False
    return True


def _listed(kind: str, message: str) -> list[str]:
    line = re.search(rf'^\t{kind} key\(s\) in state_dict: "(.*)"\. $', message, re.MULTILINE)
    return line[1].split('", "') if line else []


def _renamed(model: nn.Module, state: State, strays: Collection[str], missing: Any, unwraps: bool) -> State:
    """`state` itself if no stray key fits a tensor that has none."""
    if not strays or missing == []:
        return state
    tensors = _saved_tensors(model)
    unused = {key for key in strays if key in state and key not in tensors}
    if (converted := _converted(model, state, unused, tensors)) is not state:
        return converted
    if missing is None:
        missing = [name for name in tensors if name not in state]
    keys = [key for key in state if isinstance(key, str)]
    pairs = rematch(unused, missing, set(keys) - unused, levels(model))
    if len(pairs) < len(unused) and unwraps and (body := body_among(model, set(missing) - {*pairs.values()})):
        routes = {key: key for key in keys if key in tensors} | pairs
        found = _past_unknown_wrappers(keys, routes, tensors, body)
        more = {key: name for key, name in found.items() if key not in routes}
        if more.keys() <= unused and all(fits(state[key], tensors[name]) for key, name in more.items() if name in body):
            pairs |= more
    pairs = {key: name for key, name in pairs.items() if fits(state[key], tensors.get(name))}
    if not pairs:
        return state
    loader_call.log(model, rerouted(pairs))
    return _with_keys(state, pairs)


def _past_unknown_wrappers(keys: list[str], routes: dict[str, str], names: State, body: set[str]) -> dict[str, str]:
    """If no key fits as it is, one prefix may be all that the keys have more, or less, than the names."""
    if not routes:
        probe, present = f".{max(body, key=len)}", set(keys)
        inside = [key[: 1 - len(probe)] for key in keys if key.endswith(probe)]
        found = [{prefix + name: name for name in names if prefix + name in present} for prefix in inside[:2]]
        for prefix in unknown_wrappers.common_prefixes(names):
            found.append({key: prefix + key for key in keys if prefix + key in names})
        # Of two candidates, such as a model and its moving average, neither is certain.
        if len(whole := [each for each in found if body <= set(each.values())]) == 1 and len(inside) < 2:
            return whole[0]
    return unknown_wrappers.reroute(keys, routes, names, body, lambda bare: {k: k for k in bare if k in names})


def _converted(model: nn.Module, state: State, misfits: Collection[str], tensors: State) -> State:
    """As `from_pretrained` would load it, if the library's table explains a key that does not fit as it is."""
    table = conversions.of(model) if is_on("trainer-resume") else None
    if table is None or not (explained := [key for key in misfits if key in state and table.changes(key)]):
        return state
    routes = table.routes(state, tensors)
    pairs = {
        k: name for k, name in routes.items() if k != name and not table.computes(k) and fits(state[k], tensors[name])
    }
    used, computed = set(), {}
    for keys, values in table.computed(routes, state):
        if all(name in tensors and fits(value, tensors[name]) for name, value in values.items()):
            used.update(keys)
            computed.update(values)
    if not any(key in pairs or key in used for key in explained):
        return state
    converted = _with_keys(state, pairs, dropped=used)
    converted.update(computed)
    names = [*pairs.values(), *computed]
    loader_call.log(model, [Finding("restored", name, "converted as from_pretrained does") for name in names])
    return converted


def _without_old_buffers(model: nn.Module, state: State, unexpected: list[str]) -> State:
    """A key is redundant if it equals a buffer that is no longer saved, as `position_ids` does."""
    with plain_torch():
        held = ((key, _tensor_at(model, key), state[key]) for key in unexpected if key in state)
        real = [
            (k, b, v) for k, b, v in held if b is not None and isinstance(v, Tensor) and not (b.is_meta or v.is_meta)
        ]
        same = {key for key, buffer, value in real if same_values(buffer.to(value), value)}
    loader_call.log(
        model, [Finding("restored", key, "equals a buffer that is no longer saved") for key in sorted(same)]
    )
    return _with_keys(state, {}, dropped=same) if same else state


def _with_keys(state: State, pairs: Mapping[str, str], dropped: Collection[str] = ()) -> OrderedDict[str, Any]:
    renamed: Any = OrderedDict((key, state[key]) for key in state if key not in pairs and key not in dropped)
    renamed.update((name, state[key]) for key, name in pairs.items())
    if (versions := getattr(state, "_metadata", None)) is not None:
        owners = {name.rpartition(".")[0]: key.rpartition(".")[0] for key, name in pairs.items()}
        renamed._metadata = {**versions, **{new: versions[old] for new, old in owners.items() if old in versions}}
    return renamed
