"""Real models that build in milliseconds, and the bit-for-bit comparison with an eager build."""

from __future__ import annotations

import json
import tempfile
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn

from loadguard.reproductions import Wrong

SMALL = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
VISION = {**SMALL, "image_size": 8, "patch_size": 4}
TEXT = {
    **SMALL,
    "vocab_size": 64,
    "max_position_embeddings": 8,
    "bos_token_id": 0,
    "eos_token_id": 1,
    "pad_token_id": 1,
}


def trained(model: Any) -> Any:
    """Give every parameter values that no initialiser would produce."""
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.copy_(torch.randn_like(parameter) * 0.3 + 0.1)
    return model.eval()


def tensors_of(model: nn.Module) -> dict[str, Tensor]:
    """Every tensor by name. This is the oracle's own walk: one that loadguard misses must not be missed here too."""
    found = dict(model.named_parameters(remove_duplicate=False)) | dict(model.named_buffers(remove_duplicate=False))
    for prefix, module in model.named_modules(remove_duplicate=False):
        for key, value in vars(module).items():
            if key not in ("_parameters", "_buffers", "_modules", "_hf_hook"):
                found.update(_nested(f"{prefix}.{key}".lstrip("."), value))
    return found


def _nested(name: str, value: Any) -> Iterator[tuple[str, Tensor]]:
    if issubclass(type(value), Tensor):
        yield name, value
    elif issubclass(type(value), (list, tuple, dict, SimpleNamespace)):
        entries = vars(value) if isinstance(value, SimpleNamespace) else value
        for key, item in dict.items(entries) if isinstance(entries, dict) else enumerate(entries):
            yield from _nested(f"{name}[{key!r}]", item)


def components(loaded: Any) -> dict[str, nn.Module]:
    parts = {"": loaded} if isinstance(loaded, nn.Module) else loaded.components
    return {name: part for name, part in parts.items() if isinstance(part, nn.Module)}


def require_same(model: nn.Module, eager: nn.Module) -> None:
    """Raise `Wrong` unless every tensor has the bits, dtype and sharing of its eager counterpart."""
    have = tensors_of(model)
    first_name: dict[int, str] = {}
    wrong = []
    for name, expected in tensors_of(eager).items():
        tensor, first = have.get(name), first_name.setdefault(id(expected), name)
        if tensor is None or tensor.is_meta:
            wrong.append(f"{name} is {'absent' if tensor is None else 'on meta'}")
        elif tensor.dtype != expected.dtype or not torch.equal(tensor.cpu(), expected.cpu()):
            wrong.append(f"{name} differs")
        elif tensor is not have.get(first):
            wrong.append(f"{name} is not tied to {first}")
    if wrong:
        raise Wrong(f"{len(wrong)} tensors are wrong: {'; '.join(wrong[:3])}")


def write(state: Mapping[str, Tensor], file: Path) -> None:
    from safetensors.torch import save_file

    save_file({key: value.detach().clone().contiguous() for key, value in state.items()}, file, {"format": "pt"})


class Net(nn.Module):
    """Has one of each tensor that a meta load loses: a tie, a non-persistent buffer and an attribute."""

    def __init__(self) -> None:
        super().__init__()
        self.embed = nn.Embedding(6, 4)
        self.head = nn.Linear(4, 6, bias=False)
        self.head.weight = self.embed.weight
        self.register_buffer("steps", torch.arange(4.0) / 3 + 0.7, persistent=False)
        self.scales = [torch.full((4,), 1.5)]

    def forward(self, ids: Tensor) -> Tensor:
        return self.head(self.embed(ids) * self.steps * self.scales[0].to(ids.device))


def on_meta(build: Callable[[], nn.Module] = Net) -> Any:
    with torch.device("meta"):
        return build()


def custom_base() -> Any:
    """A base for model classes as people write them, whose `_init_weights` covers linear layers and embeddings."""
    from transformers import PretrainedConfig, PreTrainedModel

    class Config(PretrainedConfig):
        model_type = "custom"

    class Base(PreTrainedModel):
        config_class = Config
        base_model_prefix = "core"

        def _init_weights(self, module: nn.Module) -> None:
            if isinstance(module, (nn.Linear, nn.Embedding)):
                nn.init.normal_(module.weight, std=0.02)
            if isinstance(module, nn.Linear) and module.bias is not None:
                nn.init.zeros_(module.bias)

    return Base


def saved(model_class: Any, folder: Path) -> Any:
    """A trained model of a custom class, saved to `folder`."""
    model = trained(model_class(model_class.config_class()))
    model.save_pretrained(folder)
    return model


def clip_config() -> Any:
    from transformers import CLIPConfig

    return CLIPConfig(text_config=dict(TEXT), vision_config=dict(VISION), projection_dim=8)


def clip() -> Any:
    from transformers import CLIPModel

    return trained(CLIPModel(clip_config()))


def clip_text() -> Any:
    from transformers import CLIPTextConfig, CLIPTextModel

    return trained(CLIPTextModel(CLIPTextConfig(**TEXT)))


def llava() -> Any:
    from transformers import LlavaConfig, LlavaForConditionalGeneration

    text = {**SMALL, "model_type": "llama", "vocab_size": 32, "num_key_value_heads": 2}
    config = LlavaConfig(text_config=text, vision_config={**VISION, "model_type": "clip_vision_model"})
    return trained(LlavaForConditionalGeneration(config))


def lora(**settings: Any) -> Any:
    """Its B matrices are not zero, as after training."""
    from peft import LoraConfig

    return LoraConfig(**{"r": 2, "lora_alpha": 2, "target_modules": ["q_proj"], "init_lora_weights": False, **settings})


def with_text_level(state: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """A CLIP text encoder's weights under the names of transformers 4."""
    return {"text_model." + key.removeprefix("text_model."): value for key, value in state.items()}


def vae() -> Any:
    from diffusers import AutoencoderKL

    return trained(AutoencoderKL(block_out_channels=(4,), norm_num_groups=2, sample_size=8))


def unet() -> Any:
    from diffusers import UNet2DConditionModel

    model = UNet2DConditionModel(
        sample_size=8,
        block_out_channels=(8,),
        layers_per_block=1,
        down_block_types=("CrossAttnDownBlock2D",),
        up_block_types=("CrossAttnUpBlock2D",),
        cross_attention_dim=SMALL["hidden_size"],
        attention_head_dim=2,
        norm_num_groups=2,
    )
    return trained(model)


def stable_diffusion() -> Any:
    """A whole pipeline, with tokenizer and safety checker, that makes 8 x 8 images."""
    from diffusers import DDIMScheduler, StableDiffusionPipeline
    from diffusers.pipelines.stable_diffusion.safety_checker import StableDiffusionSafetyChecker
    from transformers import CLIPImageProcessor

    checker = trained(StableDiffusionSafetyChecker(clip_config()))
    checker.concept_embeds_weights.data += 2  # thresholds that no cosine reaches, so that no image is blacked out
    return StableDiffusionPipeline(
        vae=vae(),
        text_encoder=clip_text(),
        tokenizer=tokenizer(),
        unet=unet(),
        scheduler=DDIMScheduler(steps_offset=1, clip_sample=False),
        safety_checker=checker,
        feature_extractor=CLIPImageProcessor(size={"shortest_edge": 8}, crop_size={"height": 8, "width": 8}),
    )


def tokenizer() -> Any:
    from transformers import CLIPTokenizer

    letters = [letter + end for letter in "abcdefghijklmnopqrstuvwxyz" for end in ("", "</w>")]
    with tempfile.TemporaryDirectory() as folder:
        tokens = ["<|startoftext|>", "<|endoftext|>", *letters]
        Path(folder, "vocab.json").write_text(json.dumps({token: index for index, token in enumerate(tokens)}))
        Path(folder, "merges.txt").write_text("#version: 0.2\n")
        return CLIPTokenizer.from_pretrained(folder, model_max_length=TEXT["max_position_embeddings"])
