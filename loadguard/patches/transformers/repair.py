"""The repair of the model of a running `from_pretrained`."""

from __future__ import annotations

import copy
import sys
from collections.abc import Callable, Collection, Iterable
from typing import Any

import torch
from torch import nn

from loadguard.core.call_stack import frames
from loadguard.core.loading.loader_call import LoaderCall
from loadguard.core.loading.loader_repair import LoaderRepair, twin_of
from loadguard.core.loading.repair import PARTIAL, PRETRAINED_WITH_NEW_WEIGHTS
from loadguard.core.model.slots import SAVED, Slot
from loadguard.patches.damaged_checkpoint import check_index
from loadguard.patches.transformers.conversions import Conversions
from loadguard.patches.transformers.library import awaits_broadcast, modeling_utils
from loadguard.report import Finding


class PretrainedRepair(LoaderRepair):
    def __init__(
        self,
        call: LoaderCall,
        model: nn.Module,
        device_map: Any,
        dtype: Any = None,
        quantizer: Any = None,
        *,
        has_twin: bool = False,
        reads_everything: bool = False,
        fetch: Any = None,
    ) -> None:
        self.is_partitioned = quantizer is None and bool(modeling_utils().is_deepspeed_zero3_enabled())
        self.awaits_broadcast = awaits_broadcast()
        self.reads_everything = reads_everything
        self.has_marked_missing = False
        self.reported_missing: Callable[[], Collection[str]] = tuple
        self.prefilled: list[tuple[Finding, Slot, int]] = []  # with the count of writes that each had then
        policy = PARTIAL if self.awaits_broadcast else PRETRAINED_WITH_NEW_WEIGHTS
        build = _builder(model) if has_twin or self.is_partitioned else None
        options = {"device_map": device_map, "fetch": fetch}
        super().__init__(call, model, policy, checks=[check_index], build=build, dtype=dtype, **options)
        self.is_quantized = bool(getattr(quantizer, "pre_quantized", False))

    def note_outcome(self, missing: Callable[[], Collection[str]], resized: Collection[Any]) -> None:
        """What transformers reports, which knows its conversions and the keys that a class lets it ignore."""
        self.reported_missing = missing
        self.resized = self._named(name if isinstance(name, str) else name[0] for name in resized)
        if self.resized:
            self.refuse_placeholders()

    def find_missing(self) -> set[str]:
        return self._named(self.reported_missing()).difference(self.routes.values())

    def keys_of_saved_class(self) -> Collection[str]:
        """A captioning model's text decoder is not a misnamed text encoder, though it has the shapes of one."""
        config = self.model.config
        names = [name for name in getattr(config, "architectures", None) or () if name != type(self.model).__name__]
        cls = getattr(sys.modules["transformers"], str(names[0]), None) if names else None
        if getattr(cls, "config_class", None) is not type(config):
            return ()
        twins: list[Any] = []

        def build() -> Any:
            twins.append(cls(copy.deepcopy(config)))  # type: ignore[misc]
            return twins[0]

        tensors = {slot.name for slot in twin_of(build, torch.get_default_dtype())() if slot.kind in SAVED}
        return Conversions(twins[0]).routes(self.keys, tensors) if twins else ()

    def _named(self, reported: Iterable[str]) -> set[str]:
        """Version 4 reports names as the checkpoint would have them."""
        prefix = f"{self.model.base_model_prefix}."
        forms = ((name, prefix + name, name.removeprefix(prefix)) for name in reported)
        return {next((name for name in each if name in self.names), "") for each in forms} - {""}

    def before_filling(self, step: Callable[[Any], None]) -> None:
        self.checks = [*self.checks, step]


def _builder(model: Any) -> Any:
    """Repeat the constructor call. Its arguments are only to be had from transformers' frame that made it."""
    names = {"model_args", "model_kwargs"}
    ours = (frame for frame in frames() if frame.f_globals is vars(modeling_utils()))
    frame = next((frame for frame in ours if names <= set(frame.f_code.co_varnames)), None)
    if frame is None:
        return None
    args, kwargs = frame.f_locals["model_args"], frame.f_locals["model_kwargs"]
    return lambda: type(model)(copy.deepcopy(model.config), *args, **kwargs)
