"""Let model classes written for transformers 4 be built and loaded, with their ties, on transformers 5."""

from __future__ import annotations

import contextlib
import functools
import inspect
import re
from copy import deepcopy
from typing import Any

from torch import nn

from loadguard.catalogue.legacy import CONVERTS_CUSTOM_CHECKPOINTS
from loadguard.core.loading import loader_call
from loadguard.core.model.protect import put_back
from loadguard.core.model.slots import SAVED, modules, slots
from loadguard.core.per_thread import attribute_on
from loadguard.gates import holds
from loadguard.patches.arguments import Args, Function, Kwargs, named
from loadguard.patches.transformers import library


def _declares_list(model: Any) -> bool:
    return isinstance(model._tied_weights_keys, (list, tuple, set))


def _ties_unasked(model: Any) -> bool:
    """Version 4 tied the output embedding whether or not the class listed it."""
    if model._tied_weights_keys is not None or not library.is_custom(model):
        return False
    from loadguard.patches.legacy.attributes import OUTDATED

    return OUTDATED.has(type(model).get_output_embeddings)


@functools.lru_cache(256)
def _is_old_signature(tie_weights: Function) -> bool:
    parameters = inspect.signature(tie_weights).parameters.values()
    return not any(p.name == "recompute_mapping" or p.kind is p.VAR_KEYWORD for p in parameters)


def expand_tied_keys(wrapped: Function, model: Any, args: Args, kwargs: Kwargs) -> Any:
    """A list names the copies only. Their source is the input embedding, or what the constructor tied them to."""
    if not (_declares_list(model) or _ties_unasked(model)) or named(wrapped, args, kwargs).get("all_submodels"):
        return wrapped(*args, **kwargs)
    held = [slot for slot in slots(model, attributes=False) if slot.kind in SAVED]
    listed = {slot.name for slot in held if any(re.search(key, slot.name) for key in model._tied_weights_keys or ())}
    sources: dict[int, str] = {}
    for slot in sorted(held, key=lambda slot: slot.name in listed):
        sources.setdefault(id(slot.tensor), slot.name)
    mapping = {slot.name: sources[id(slot.tensor)] for slot in held if slot.name in listed}
    head = model.get_output_embeddings() if listed or model._tied_weights_keys is None else None
    if head is not None and getattr(model.config.get_text_config(decoder=True), "tie_word_embeddings", True):
        table = sources.get(id(getattr(model.get_input_embeddings(), "weight", None)))
        mapping.update({s.name: table for s in held if table and s.module is head and s.key == "weight"})
    return {copy: source for copy, source in mapping.items() if copy != source}


def tied_weight_keys(wrapped: Function, _: None, args: Args, kwargs: Kwargs) -> Any:
    """The copies that `save_pretrained` leaves out."""
    declared = [(prefix, getattr(module, "_tied_weights_keys", None) or ()) for prefix, module in modules(args[0])]
    declared += [
        (prefix, list(model.get_expanded_tied_weights_keys()))
        for prefix, model in library.submodels(args[0])
        if _ties_unasked(model)
    ]
    if all(isinstance(keys, dict) or not keys for _, keys in declared):
        return wrapped(*args, **kwargs)
    return [prefix + key for prefix, keys in declared for key in keys]


def _stand_in_for_post_init(model: Any) -> None:
    if "all_tied_weights_keys" not in vars(model):
        model.all_tied_weights_keys = model.get_expanded_tied_weights_keys(all_submodels=True)


def tying_as_in_version_4(model: Any) -> contextlib.AbstractContextManager[None]:
    """For the `init_weights` of a custom class."""
    _stand_in_for_post_init(model)  # older classes call init_weights() and not post_init()
    _run_tie_hooks(model)
    return _new_signature(model)


def conversion_mapping(wrapped: Function, _: None, args: Args, kwargs: Kwargs) -> Any:
    """The first step of `from_pretrained` that sees the whole, newly built model."""
    model = named(wrapped, args, kwargs)["model"]
    running = loader_call.current()
    if running is not None and not running.repairs and library.is_custom(model):
        for _, submodel in reversed(library.submodels(model)):
            if "all_tied_weights_keys" not in vars(submodel):
                _stand_in_for_post_init(submodel)
                _run_tie_hooks(submodel)
                if _is_old_signature(type(submodel).tie_weights):
                    with _new_signature(submodel):
                        submodel.tie_weights()
    conversions = wrapped(*args, **kwargs)
    if library.is_custom(model) and holds(CONVERTS_CUSTOM_CHECKPOINTS):
        names = {slot.name for slot in slots(model, attributes=False)}
        return [conversion for conversion in conversions if not _leads_away(conversion, names)]
    return conversions


def _leads_away(conversion: Any, names: set[str]) -> bool:
    """The library picks conversions by `model_type`, also for custom code that still has the old layout."""
    probe = deepcopy(conversion)  # it notes that it has been used
    targets = [target for name in names if (target := probe.rename_source_key(name)[0]) != name]
    return bool(targets) and names.isdisjoint(targets)


def finalize(wrapped: Function, _: None, args: Args, kwargs: Kwargs) -> Any:
    model, _config, outcome = named(wrapped, args, kwargs).values()
    if not library.is_custom(model):
        return wrapped(*args, **kwargs)
    for prefix, submodel in library.submodels(model):
        declared = submodel._tied_weights_keys
        # The default for tie_word_embeddings used to be True, so old configs do not mention it.
        if isinstance(declared, dict) and not hasattr(submodel.config, "tie_word_embeddings"):
            pairs = {prefix + copy: prefix + source for copy, source in declared.items()}
            model.all_tied_weights_keys.update({c: s for c, s in pairs.items() if c in outcome.missing_keys})
    missing = outcome.missing_keys
    due = {
        copy: source
        for copy, source in model.all_tied_weights_keys.items()
        if copy in missing and source not in missing
    }
    with _new_signature(model):
        result = wrapped(*args, **kwargs)
    # Some releases take a remote class's missing head for a loaded one, and leave it on meta.
    held = {slot.name: slot for slot in slots(model, attributes=False)} if due else {}
    for copy, source in due.items():
        if copy in held and source in held and held[copy].tensor.is_meta:
            held[copy].put(held[source].tensor)
    return result


def _run_tie_hooks(model: Any) -> None:
    """transformers 4 let any module tie its own weights in `_tie_weights`."""
    for _, module in modules(model):
        if library.is_custom(module) and hasattr(type(module), "_tie_weights"):
            with _old_helper(module):
                module._tie_weights()


def _tie_or_clone_weights(head: nn.Module, table: nn.Module) -> None:
    head.weight = table.weight


def _old_helper(model: Any) -> contextlib.AbstractContextManager[None]:
    if hasattr(model, "_tie_or_clone_weights"):
        return contextlib.nullcontext()
    return attribute_on(model, "_tie_or_clone_weights", _tie_or_clone_weights)


def _new_signature(model: Any) -> contextlib.AbstractContextManager[None]:
    """For the time of one call, let `model.tie_weights` take the arguments that transformers 5 passes."""
    override = type(model).tie_weights
    if not _is_old_signature(override) or "tie_weights" in vars(model):
        return contextlib.nullcontext()

    def tie_weights(missing_keys: set[str] | None = None, **options: Any) -> None:
        if missing_keys is not None:
            library.modeling_utils().PreTrainedModel.tie_weights(model, missing_keys=missing_keys, **options)
        saved = [slot for slot in slots(model, attributes=False) if slot.kind in SAVED and not slot.tensor.is_meta]
        with _old_helper(model):
            override(model)
        if missing_keys is not None:
            put_back([slot for slot in saved if slot.name not in missing_keys])  # a trained head stays
            loaded = {id(slot.now().tensor) for slot in saved if slot.name not in missing_keys}
            missing_keys -= {slot.name for slot in slots(model, attributes=False) if id(slot.tensor) in loaded}

    return attribute_on(model, "tie_weights", tie_weights)
