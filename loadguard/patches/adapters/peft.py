"""peft's and transformers' loaders of adapters. All but that of transformers 5 end in `set_peft_model_state_dict`."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from loadguard.core.keys import rerouted
from loadguard.core.loading import loader_call
from loadguard.core.model.fill import device_finder
from loadguard.core.tensors import like, plain_torch, values_differ
from loadguard.gates import is_on
from loadguard.patches.adapters import merged_folder, saved_keys, transaction
from loadguard.patches.adapters.fit import AdapterFit
from loadguard.patches.arguments import Args, Function, Kwargs, named
from loadguard.patches.torch import file_load
from loadguard.patches.transformers.library import files_of, read_file
from loadguard.refusal import refuse
from loadguard.report import Finding

_REWRITES_THE_BASE = ("pissa", "olora", "corda", "astra", "loftq", "lora_ga")  # values of `init_lora_weights`


def load_adapter(wrapped: Function, instance: Any, args: Args, kwargs: Kwargs) -> Any:
    """`from_pretrained` and `load_adapter` of peft, and `load_adapter` of transformers."""
    call = named(wrapped, args, kwargs)
    model, source = call.get("model", instance), call.get("model_id", call.get("peft_model_id"))
    if not isinstance(model, nn.Module):
        return wrapped(*args, **kwargs)
    is_outermost = transaction.current() is None
    with transaction.whole_or_not_at_all(model, source) as running:
        running.is_lenient |= call.get("strict_adapter_check") == "ignore"
        running.adapter_name = name = call.get("adapter_name") or "default"
        result = wrapped(*args, **kwargs)
        if is_outermost and name not in running.earlier[id(model)]:
            merged_folder.refuse_if_merged(model, name, source)
        return result


def inject_adapter(wrapped: Function, tuner: Any, args: Args, kwargs: Kwargs) -> Any:
    call, running = named(wrapped, args, kwargs), transaction.current()
    name = call["adapter_name"]
    method = str(getattr(tuner.peft_config.get(name), "init_lora_weights", "")).lower()
    if running is not None and method.startswith(_REWRITES_THE_BASE):
        if others := [other for other in tuner.peft_config if other != name]:
            cause = (
                f"its init_lora_weights={method!r} rewrites the base weights, and so changes the adapter {others[0]!r}"
            )
            remedy = "Convert it to a plain LoRA when you save it, or load it into a copy of the base model."
            refuse([Finding("mismatch", name, cause, remedy, loader_call.where(call["model"], running.source))])
        running.rewrites_base = True
    return wrapped(*args, **kwargs)


def set_state(wrapped: Function, _: None, args: Args, kwargs: Kwargs) -> Any:
    call = named(wrapped, args, kwargs)
    model, name = call["model"], call.get("adapter_name", "default")
    if running := transaction.current():
        running.reached.update(map(id, call["peft_model_state_dict"].values()))
    if is_on("peft-adapter-keys"):
        call["peft_model_state_dict"] = saved_keys.fitted(model, name, call["peft_model_state_dict"])
    config = getattr(model, "peft_config", {}).get(name)
    if not is_on("whole-adapter") or config is None or config.is_prompt_learning:
        return wrapped(**call)
    with file_load.intercepted(_Check(model, name, bool(call.get("ignore_mismatched_sizes")))):
        return wrapped(**call)


class _Check(file_load.Interception):
    """Sees the keys as peft has finally spelled them, before anything is written."""

    def __init__(self, model: nn.Module, name: str, may_resize: bool) -> None:
        self.model, self.name, self.may_resize = model, name, may_resize

    def prepare(self, state: Mapping[str, Any]) -> Mapping[str, Any]:
        fit, running = AdapterFit(self.model, self.name), transaction.current()
        if pairs := fit.pairs(state):
            loader_call.log(self.model, rerouted(pairs))
            state = {pairs.get(key, key): value for key, value in state.items()}
        if resized := fit.resized(state):
            return resized  # torch raises its own error, and has overwritten nothing
        if not (self.may_resize or (running and running.is_lenient)):
            judge(fit, state, [key for key in state if key not in fit.slots], running)
        if running and (earlier := running.earlier_than(self.model, self.name)):
            _refuse_changes_to_the_base(fit, state, earlier[0], running)
        return state


def judge(fit: AdapterFit, filled: Any, unexpected: list[str], running: transaction.Transaction | None) -> None:
    missing, unused = fit.missing(filled), fit.unused(unexpected)
    if running is None and not (missing and unexpected and (unused or not fit.own.keys() & filled)):
        return  # the caller is told what was left, and may be loading the adapter in pieces
    # diffusers makes up a config from the file, and peft adapts any layer that merely ends like one of its targets.
    spared = fit.without_effect(missing, filled) if running and running.has_no_config else set()
    due = [name for name in missing if name not in spared]
    refuse(fit.findings(due, unused, loader_call.where(fit.model, running and running.source)))
    # What is left has no effect in an eager build. On meta it would have no value.
    with plain_torch():
        device_of = device_finder(fit.slots.values())
        for slot in (fit.slots[name] for name in missing) if running else ():
            if slot.tensor.is_meta and ".lora_" in slot.name:
                slot.put(like(slot.tensor, torch.zeros_like(slot.tensor, device=device_of(slot))))


def _refuse_changes_to_the_base(fit: AdapterFit, state: Mapping[str, Any], other: str, running: Any) -> None:
    shared = ((key, fit.slots[key].tensor) for key in state if key in fit.slots and f".{fit.name}" not in key)
    with plain_torch():
        changed = [
            key for key, tensor in shared if isinstance(state[key], Tensor) and values_differ(tensor, state[key])
        ]
    cause = f"a weight of the base that this adapter would overwrite, and so change the adapter {other!r}"
    where = loader_call.where(fit.model, running.source)
    refuse(Finding("mismatch", key, cause, "Load it into a copy of the base model.", where) for key in changed)


def check_outcome(call: Kwargs, outcome: Any) -> None:
    """transformers 5 has read an adapter with its own loader, which was given `call`."""
    model, running = call["model"], transaction.current()
    if running is None or running.is_lenient or running.adapter_name not in vars(model).get("peft_config", ()):
        return
    fit = AdapterFit(model, running.adapter_name)
    filled = fit.own.keys() - set(outcome.missing_keys)
    if filled or not (fit.own and outcome.unexpected_keys):
        return judge(fit, filled, sorted(outcome.unexpected_keys), running)
    result = _load_with_peft(call, running.adapter_name)
    _replace(outcome.missing_keys, result.missing_keys)
    _replace(outcome.unexpected_keys, result.unexpected_keys)


def _load_with_peft(call: Kwargs, name: str) -> Any:
    """As transformers 4 does. Early releases of 5 know peft's prefix only in front of `model.`."""
    from peft import set_peft_model_state_dict

    states = [call["state_dict"]] if call["state_dict"] else [read_file(file, call) for file in files_of(call)]
    state = {key.removeprefix(saved_keys.PREFIX): value for each in states for key, value in each.items()}
    return set_peft_model_state_dict(call["model"], state, name)


def _replace(reported: Any, keys: list[str]) -> None:
    reported.clear()
    (reported.update if isinstance(reported, set) else reported.extend)(keys)
