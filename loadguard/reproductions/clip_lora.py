"""A LoRA for the text encoder has the old key names, and an alpha for each layer."""

from pathlib import Path

import torch

from loadguard.reproductions import Wrong, tiny


def reproduce(folder: Path) -> None:
    from diffusers import StableDiffusionPipeline
    from peft.tuners.lora import LoraLayer

    encoder = tiny.clip_text()
    expected = {"q_proj": 1.0, "k_proj": 1.0, "v_proj": 4.0, "out_proj": 1.0}
    state: dict[str, torch.Tensor] = {}
    alphas = {}
    for name, scale in expected.items():
        layer = f"text_encoder.text_model.encoder.layers.0.self_attn.{name}"
        state |= {f"{layer}.lora_A.weight": torch.ones(2, 16), f"{layer}.lora_B.weight": torch.ones(16, 2)}
        alphas[f"{layer}.alpha"] = 2 * scale
    StableDiffusionPipeline.load_lora_into_text_encoder(state, alphas, encoder, prefix="text_encoder")
    layers = {name.rpartition(".")[2]: m for name, m in encoder.named_modules() if isinstance(m, LoraLayer)}
    scales = {name: next(iter(layer.scaling.values())) for name, layer in layers.items()}
    if scales != expected:
        raise Wrong(f"the layers are scaled by {scales}")
