"""An `init_empty_weights` that keeps ties, is recorded, and leaves other threads alone."""

from __future__ import annotations

import contextlib
import os
import sys
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn

from loadguard.core import per_thread
from loadguard.core.loading import loader_call
from loadguard.core.model.hand_over import hand_over
from loadguard.core.recording.recipe import stand_in
from loadguard.core.recording.recorder import Recorder
from loadguard.core.tensors import like, storage_of, unobserved
from loadguard.patches.arguments import Args, Function, Kwargs, named

_KEPT_VALUE_BYTES = 256 << 10  # a buffer may be computed from a small parameter


def init_on_device(wrapped: Function, _: None, args: Args, kwargs: Kwargs) -> Any:
    call = named(wrapped, args, kwargs)
    include_buffers = call.get("include_buffers")
    if include_buffers is None and "ACCELERATE_INIT_INCLUDE_BUFFERS" in os.environ:
        from accelerate.utils import parse_flag_from_env

        include_buffers = parse_flag_from_env("ACCELERATE_INIT_INCLUDE_BUFFERS")
    if include_buffers:  # a device context, which is for one thread and recorded already
        return wrapped(*args, **kwargs)
    return _parameters_on(torch.device(call["device"]), lambda: False)


def peft_init_on_device(wrapped: Function, _: None, args: Args, kwargs: Kwargs) -> Any:
    call = named(wrapped, args, kwargs)
    if call.get("include_buffers"):
        return wrapped(*args, **kwargs)
    module = sys.modules["peft.utils.integrations"]
    return _parameters_on(torch.device(call["device"]), lambda: getattr(module._init_on_device, "_skip", False))


@contextlib.contextmanager
def _parameters_on(device: torch.device, is_paused: Callable[[], bool]) -> Iterator[None]:
    register = per_thread.current(per_thread.REGISTER_PARAMETER)
    running = loader_call.current()
    records = device.type == "meta" and (running is None or running.is_recorded)
    moved: dict[int, tuple[weakref.ref[Any], weakref.ref[Any]]] = {}

    def register_on_device(module: nn.Module, name: str, param: Any) -> None:
        if param is None:
            return register(module, name, param)
        with unobserved():
            if isinstance(param, nn.Parameter) and param.device != device and not is_paused():
                old, new = (ref() for ref in moved[id(param)]) if id(param) in moved else (None, None)
                if old is not param or new is None:
                    hand_over(param, new := _move(param, device, records))
                    moved[id(param)] = weakref.ref(param), weakref.ref(new)
                param = new
        register(module, name, param)

    try:
        with (
            per_thread.replaced_in_this_thread({per_thread.REGISTER_PARAMETER: register_on_device}),
            Recorder() if records else contextlib.nullcontext(),
        ):
            yield
    finally:
        moved.clear()


def _move(param: Any, device: torch.device, records: bool) -> Any:
    if type(param) is nn.Parameter and device.type == "meta" and storage_of(param) is not None:
        is_kept = records and param.nbytes <= _KEPT_VALUE_BYTES
        return like(param, stand_in(param) if is_kept else torch.empty_like(param, device=device))
    # Subclasses, such as those of bitsandbytes, take their attributes as arguments.
    options = {**vars(param), "requires_grad": param.requires_grad}
    flags = {key: options.pop(key) for key in ("_is_hf_initialized", "_is_param") if key in options}
    result = (nn.Parameter if "_is_param" in flags else type(param))(
        param.to(device), **({"requires_grad": param.requires_grad} if "_is_param" in flags else options)
    )
    vars(result).update(flags)
    return result
