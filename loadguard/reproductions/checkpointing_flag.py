"""A flag set by hand, on a transformers encoder and on a diffusers model, must make the layers run again."""

from __future__ import annotations

from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch

from loadguard.reproductions import Wrong


def reproduce(folder: Path) -> None:
    with torch.random.fork_rng(devices=[]), torch.enable_grad():
        if find_spec("transformers") or not find_spec("diffusers"):
            _clip_encoder()
        if find_spec("diffusers"):
            _autoencoder()


def _clip_encoder() -> None:
    from transformers import CLIPVisionConfig, CLIPVisionModel

    config = CLIPVisionConfig(
        hidden_size=8, intermediate_size=8, num_hidden_layers=1, num_attention_heads=2, image_size=4, patch_size=2
    )
    model = CLIPVisionModel(config)
    encoder = getattr(model, "vision_model", model).encoder
    encoder.gradient_checkpointing = True
    _expect_second_run(model, encoder.layers[0].layer_norm1)


def _autoencoder() -> None:
    from diffusers import AutoencoderKL

    model = AutoencoderKL(block_out_channels=(4,), norm_num_groups=2)
    model.gradient_checkpointing = True
    _expect_second_run(model, model.encoder.down_blocks[0].resnets[0].norm1)


def _expect_second_run(model: Any, inner: Any) -> None:
    runs = []
    inner.register_forward_pre_hook(lambda *_: runs.append(1))
    model.train()(torch.randn(1, 3, 4, 4))[0].square().sum().backward()
    if len(runs) != 2:
        raise Wrong(f"a layer of {type(model).__name__} ran {len(runs)} time(s), where checkpointing runs it twice")
