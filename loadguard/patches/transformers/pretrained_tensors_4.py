"""transformers 4 initialises what the checkpoint lacks, and then reads it."""

from __future__ import annotations

import contextlib
from collections.abc import Collection, Iterable
from typing import Any

import torch
from torch import Tensor, nn

from loadguard.core.dtype_lock import DefaultDtypeLock
from loadguard.core.loading import loader_call
from loadguard.core.model import markers
from loadguard.core.model.protect import protected_from_writes
from loadguard.core.model.slots import SAVED, slots
from loadguard.core.recording.generators import global_generator_untouched
from loadguard.core.recording.recorder import Recorder
from loadguard.core.tensors import plain_torch
from loadguard.patches.arguments import Args, Function, Kwargs
from loadguard.patches.transformers import library
from loadguard.patches.transformers.repair import PretrainedRepair
from loadguard.patches.transformers.ties_4 import settle_ties


def begin(call: loader_call.LoaderCall, arguments: Kwargs) -> PretrainedRepair:
    model = arguments["model"]
    routes: dict[str, str] = {}
    if "loaded_keys" in arguments and call.repairs_tensors:  # before 4.50 the weights are tied only further in
        model.tie_weights()
    settings = map(arguments.get, ("device_map", "dtype", "hf_quantizer"))
    repair = PretrainedRepair(
        call, model, *settings, has_twin=True, fetch=lambda names: _fetch(routes, arguments, names)
    )
    routes = repair.routes
    return repair


def after_reading(repair: PretrainedRepair) -> None:
    loaded = set(repair.routes.values())
    with plain_torch():
        for name, tensor in repair.saved_now() if loaded and len(loaded) < len(repair.names) else ():
            if (
                name not in loaded and tensor.dtype == torch.float32
            ):  # it may be cast, as one of `_keep_in_fp32_modules`
                markers.notice_spread(tensor)
    if not repair.has_marked_missing and loaded:  # _fast_init=False initialises nothing
        _mark_missing(repair, loaded)
    settle_ties(repair, loaded)


def _fetch(routes: dict[str, str], call: Kwargs, names: Iterable[str]) -> dict[str, Tensor]:
    wanted = set(names)
    keys = {key: name for key, name in routes.items() if name in wanted}
    values: dict[str, Tensor] = {}
    for source in [call["state_dict"]] if call["state_dict"] is not None else library.files_of(call):
        if len(values) < len(keys):
            state = source if isinstance(source, dict) else library.read_file(source, call)
            values.update({name: state[key] for key, name in keys.items() if key in state and not state[key].is_meta})
    return values


def _mark_missing(repair: PretrainedRepair, loaded: Collection[str] = ()) -> None:
    """Mark the memory that transformers has given to meta tensors that the checkpoint lacks."""
    repair.has_marked_missing = True
    with plain_torch():
        for name, slot in () if repair.awaits_broadcast else repair.names.items():
            tensor = None if slot.tensor is None or name in loaded else slot.current()
            if tensor is not slot.tensor and type(tensor) in (Tensor, nn.Parameter):
                markers.mark(tensor, spreads=True)


def initialize(wrapped: Function, model: Any, args: Args, kwargs: Kwargs) -> Any:
    call = loader_call.current()
    if call is None or not call.is_reading:
        return wrapped(*args, **kwargs)
    repair, module = call.repairs[0], args[0]
    if not repair.has_marked_missing:
        _mark_missing(repair)
    if not vars(module).get("_is_hf_initialized"):
        # It may compute under the default dtype. The recorder spares it the slow fills of weights that are on meta.
        with Recorder() if repair.was_built_on_meta else contextlib.nullcontext():
            return DefaultDtypeLock().around(wrapped, *args, **kwargs)
    if module._non_persistent_buffers_set and library.is_custom(model):
        # The module is passed over because its weights are loaded, but an eager build also initialises its buffers.
        with global_generator_untouched(), protected_from_writes([s for s in slots(module) if s.kind in SAVED]):
            DefaultDtypeLock().around(model._init_weights, module)
    return wrapped(*args, **kwargs)
