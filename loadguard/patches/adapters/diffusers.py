"""diffusers hands each component the keys that start with its name, and drops the rest."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from torch import nn

from loadguard.core.keys import rerouted
from loadguard.core.loading import loader_call
from loadguard.core.model.slots import locate
from loadguard.patches.adapters import transaction
from loadguard.patches.arguments import Args, Function, Kwargs, named
from loadguard.refusal import refuse
from loadguard.report import Finding

_DENOISERS = ("unet", "transformer")


def load_into_pipeline(wrapped: Function, pipeline: Any, args: Args, kwargs: Kwargs) -> Any:
    call = named(wrapped, args, kwargs)
    if call.get("hotswap") or transaction.current():  # a hot swap writes in place, and has checks of its own
        return wrapped(*args, **kwargs)
    with transaction.whole_or_not_at_all(pipeline, call.get("pretrained_model_name_or_path_or_dict")) as running:
        running.pipeline, running.has_no_config = pipeline, True
        result = wrapped(*args, **kwargs)
        if running.state is not None:
            parts = {name: part for name, part in vars(pipeline).items() if part is None or isinstance(part, nn.Module)}
            # A component that the caller has left out gets nothing, and is no fault.
            served = {*getattr(pipeline, "_lora_loadable_modules", parts), *(n for n, p in parts.items() if p is None)}
            served |= {key.partition(".")[0] for key, value in running.state.items() if id(value) in running.reached}
            _refuse([key for key in running.state if key.partition(".")[0] not in served], pipeline, running)
        return result


def read_for_pipeline(wrapped: Function, _: type, args: Args, kwargs: Kwargs) -> Any:
    """`lora_state_dict`. The LoRA of a model that was saved alone has no component's name in its keys."""
    result, running = wrapped(*args, **kwargs), transaction.current()
    parts = result if isinstance(result, tuple) else (result,)
    if running is None or running.pipeline is None or not isinstance(parts[0], dict):
        return result
    owners = [name for name in _DENOISERS if _fits(vars(running.pipeline).get(name), parts[0])]
    if len(owners) == 1:
        loader_call.log(running.pipeline, rerouted({key: f"{owners[0]}.{key}" for key in parts[0]}))
        parts = tuple(part and {f"{owners[0]}.{key}": value for key, value in part.items()} for part in parts)
    running.state = dict(parts[0])
    return parts if isinstance(result, tuple) else parts[0]


def load_into_model(wrapped: Function, model: nn.Module, args: Args, kwargs: Kwargs) -> Any:
    call = named(wrapped, args, kwargs)
    if call.get("hotswap") or transaction.current():
        return wrapped(*args, **kwargs)
    with transaction.whole_or_not_at_all(model, call.get("pretrained_model_name_or_path_or_dict")) as running:
        running.has_no_config = True
        result = wrapped(*args, **kwargs)
        if running.state is None or running.reached or wrapped.__name__ != "load_lora_adapter":
            return result
        if _fits(model, running.state) and "prefix" not in call:
            return wrapped(*args, **kwargs, prefix=None)
        # A caller that names a prefix may be offering one file to each component in turn.
        if call.get("prefix") is None or _fits(model, running.state):
            _refuse(list(running.state), model, running)
        return result


def read_for_model(wrapped: Function, _: None, args: Args, kwargs: Kwargs) -> Any:
    result, running = wrapped(*args, **kwargs), transaction.current()
    if running is not None and running.pipeline is None:
        running.state = dict(result[0] if isinstance(result, tuple) else result)
    return result


def _fits(model: Any, state: Mapping[str, Any]) -> bool:
    """Whether every key is that of a LoRA for a layer of `model`."""
    is_model = isinstance(model, nn.Module) and bool(state)
    return is_model and all(
        ".lora" in key and locate(model, key.partition(".lora")[0] + ".")[0] is not None for key in state
    )


def _refuse(keys: list[str], owner: Any, running: transaction.Transaction) -> None:
    where = loader_call.where(owner, running.source)
    cause = "in the adapter's file, but under no prefix that is loaded, so it reaches no layer"
    remedy = "Check that the adapter is for this model, and that its keys start with the name of their component."
    if not running.state:
        refuse([Finding("damaged", "adapter", "its file holds no tensor", "Save it again.", where)])
    refuse(Finding("unmatched", key, cause, remedy, where) for key in keys if "lora" in key or not running.reached)


def lora_settings(wrapped: Function, _: None, args: Args, kwargs: Kwargs) -> Any:
    """A file with no alphas has the scale 1 in every layer. diffusers takes the first one's rank as every alpha."""
    settings = wrapped(*args, **kwargs)
    if not named(wrapped, args, kwargs)["network_alpha_dict"]:
        settings.update(lora_alpha=settings["r"], alpha_pattern=dict(settings["rank_pattern"]))
    return settings
