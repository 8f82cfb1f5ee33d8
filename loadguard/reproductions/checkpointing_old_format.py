"""A model with `_set_gradient_checkpointing(module, value)` must switch on and off, and keep the options given."""

from __future__ import annotations

from importlib.util import find_spec
from pathlib import Path
from typing import Any

from loadguard.reproductions import Wrong


class _OldFormat:
    supports_gradient_checkpointing = _supports_gradient_checkpointing = True
    gradient_checkpointing = False
    _gradient_checkpointing_func: Any

    def _set_gradient_checkpointing(self, module: Any, value: bool = False) -> None:
        module.gradient_checkpointing = value

    def forward(self, tensor: Any) -> Any:
        return self._gradient_checkpointing_func(abs, tensor) if self.gradient_checkpointing else abs(tensor)


def reproduce(folder: Path) -> None:
    if find_spec("transformers") or not find_spec("diffusers"):
        _transformers()
    if find_spec("diffusers"):
        _diffusers()


def _transformers() -> None:
    from transformers import PretrainedConfig, PreTrainedModel

    model = type("Net", (_OldFormat, PreTrainedModel), {"main_input_name": "tensor"})(PretrainedConfig())
    options = {"use_reentrant": False, "preserve_rng_state": False}
    (getattr(model, "activation_checkpointing_enable", None) or model.gradient_checkpointing_enable)(options)
    if model._gradient_checkpointing_func.keywords != options:
        raise Wrong("the options given to gradient_checkpointing_enable() were dropped")


def _diffusers() -> None:
    from diffusers import ModelMixin

    model = type("Net", (_OldFormat, ModelMixin), {})()
    model.enable_gradient_checkpointing()
    enabled = model.gradient_checkpointing
    model.disable_gradient_checkpointing()
    if not enabled or model.gradient_checkpointing:
        raise Wrong("the flag did not follow enable_gradient_checkpointing() and disable_gradient_checkpointing()")
