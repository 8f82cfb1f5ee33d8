"""Fixed inputs for a module, from its signature and its configuration.

They are plain data, which a fingerprint keeps, so that another version is given the same: `{"ids": rows}` stands for
integers, `{"noise": shape}` for fixed noise, `{"values": rows}` for floats and `{"image": size}` for a picture.
"""

from __future__ import annotations

import inspect
import itertools
import re
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn

from loadguard.cli.fingerprint.sketch import fixed_bytes, noise

Inputs = dict[str, Any]

PROMPT = "a red fox on a bridge"
NEW_TOKENS = 4

_LENGTH = 11
_PADDING = 3
_SAMPLES = 8000
_LATENT_SIZE = 16
_MEDIA = ("pixel_values", "input_values", "input_features")
# Optional arguments with such names are data that a model may insist on.
_DATA = re.compile(
    r"pixel|image|video|audio|bbox|visual|features|patches|prompt|lang|codes|sizes|shapes|grid|^input_(?!ids)|values$"
)


def tensors(inputs: Any, dtype: torch.dtype, device: torch.device) -> Any:
    match inputs:
        case {"ids": list(rows)}:
            return torch.tensor(rows, dtype=torch.long, device=device)
        case {"values": list(rows)}:
            return torch.tensor(rows, dtype=dtype, device=device)
        case {"noise": list(shape)}:
            return noise(shape).to(device, dtype)
        case {"image": int(size)}:
            from PIL import Image

            return Image.frombytes("RGB", (size, size), fixed_bytes(3 * size * size))
        case dict():
            return {name: tensors(value, dtype, device) for name, value in inputs.items()}
    return inputs


def cut(inputs: Inputs, rows: slice, length: int | None = None) -> Inputs:
    """Some rows of a batch that has three."""

    def part(value: Any) -> Any:
        match value:
            case {"ids": [_, _, _] as ids}:
                return {"ids": [row[:length] for row in ids[rows]]}
            case {"noise": [3, *shape]}:
                return {"noise": [len(range(3)[rows]), *shape]}
        return value

    return {name: part(value) for name, value in inputs.items()}


def parameters(function: Callable[..., Any]) -> dict[str, bool]:
    """Whether each named parameter is required."""
    try:
        found = inspect.signature(function).parameters.values()
    except ValueError:  # scripted
        return {}
    named = (each for each in found if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD))
    return {each.name: each.default is each.empty for each in named}


def lacks_data(function: Callable[..., Any], inputs: Inputs, *, counts_optional: bool) -> bool:
    """Whether a crash could be for want of an argument, and so say nothing about the model."""
    others = {name: is_required for name, is_required in parameters(function).items() if name not in inputs}
    optional = (name for name in others if counts_optional and "past_key" not in name)
    return any(others.values()) or any(map(_DATA.search, optional))


def setting(config: Any, *names: str, part: str = "", default: Any = None) -> Any:
    """The first of these that is set, in the configuration of that part of the model if it has one."""
    for owner in (getattr(config, f"{part}_config", None), config, getattr(config, "encoder", None)):
        for name in names:
            if (value := getattr(owner, name, None)) is not None:
                return value
    return default


def for_transformers(model: Any) -> list[Inputs]:
    """What to try, in this order."""
    config, accepted = model.config, parameters(model.forward)
    # A model that pools one place of a row, as CLIP does, may read padding there if that is on the left.
    pads_left = "use_cache" in accepted or type(model).__name__.endswith(("LM", "LMHeadModel", "Generation"))
    text = _text(config, pads_left) if "input_ids" in accepted else {}
    if "MultipleChoice" in type(model).__name__:
        text = {name: {"ids": [value["ids"]]} for name, value in text.items()}
    rows = len(text["input_ids"]["ids"]) if text else 1
    media = [
        {name: {"noise": [rows, *shape]}} for name in _MEDIA if name in accepted for shape in _shapes(name, config)
    ]
    if text and setting(config, "image_token_id", "image_token_index", "audio_token_id", "audio_token_index"):
        media = []  # each needs its places in the text, which only the processor knows
    attempts = [text | each for each in media] + ([text] if text else [])
    if "decoder_input_ids" in accepted:
        vocabulary = setting(getattr(config, "decoder", config), "tgt_vocab_size", "decoder_vocab_size", "vocab_size")
        attempts = [each | {"decoder_input_ids": {"ids": _ids(rows, 5, vocabulary or 2)}} for each in attempts]
    if text and setting(config, "pad_token_id", part="text") is None and "Classification" in type(model).__name__:
        attempts.append({"input_ids": {"ids": text["input_ids"]["ids"][:1]}})  # it cannot find the end of a row
    return attempts


def _ids(rows: int, length: int, vocabulary: int, avoided: frozenset[int] = frozenset()) -> list[list[int]]:
    usable = [token for token in range(min(vocabulary // 8, 1000), min(vocabulary, 5000)) if token not in avoided] or [
        0
    ]
    picks = iter(fixed_bytes(rows * length))
    return [[usable[next(picks) * len(usable) // 256] for _ in range(length)] for _ in range(rows)]


def _text(config: Any, pads_left: bool) -> Inputs:
    """A full row and two padded ones. The last is padded on the right."""
    vocabulary = setting(config, "vocab_size", part="text", default=2)
    positions = setting(config, "max_position_embeddings", part="text", default=0)
    length = min(_LENGTH, max(positions - NEW_TOKENS - 2, _PADDING + 1)) if positions > 0 else _LENGTH
    stated = {**vars(getattr(config, "text_config", None) or config), **vars(config)}
    special = (value for name, value in stated.items() if re.search("token_i(d|ndex)$", name))
    ids = _ids(3, length, vocabulary, frozenset(value for value in special if isinstance(value, int)))
    pad = setting(config, "pad_token_id", part="text")
    pad = pad if isinstance(pad, int) and 0 <= pad < vocabulary else 0
    short = length - _PADDING
    mask = [[1] * length, [0] * _PADDING + [1] * short, [1] * short + [0] * _PADDING]
    mask[1] = mask[1] if pads_left else [1] * (length - 1) + [0]
    if getattr(config, "is_encoder_decoder", False) and isinstance(end := setting(config, "eos_token_id"), int):
        for row, seen in zip(ids, mask, strict=True):
            row[-1 - seen[::-1].index(1)] = min(end, vocabulary - 1)  # their classifiers read this place
    ids = [[token if seen else pad for token, seen in zip(*row, strict=True)] for row in zip(ids, mask, strict=True)]
    return {"input_ids": {"ids": ids}, "attention_mask": {"ids": mask}}


def _shapes(name: str, config: Any) -> Iterator[list[int]]:
    if name == "pixel_values":
        size = setting(config, "image_size", part="vision", default=224)
        image = [setting(config, "num_channels", part="vision", default=3), *_pair(size)]
        if frames := setting(config, "num_frames", part="vision"):
            yield [frames, *image]
        yield image
        return
    bins = ("num_mel_bins", "input_feat_per_channel", "feature_projection_input_dim", "feature_size")
    if width := setting(config, *bins, part="audio"):
        if name == "input_features":
            yield [width, 2 * setting(config, "max_source_positions", part="audio", default=50)]
        yield [vars(config).get("max_length", 100) if name == "input_values" else 100, width]
    if name == "input_values":
        yield [_SAMPLES]
        yield [setting(config, "audio_channels", default=1), _SAMPLES]


def _pair(size: Any) -> list[int]:
    return list(size)[-2:] if isinstance(size, list | tuple) else [size, size]


def for_diffusers(model: Any) -> list[Inputs]:
    """Latents of each layout in turn, with whatever conditioning the configuration gives a width for."""
    config, accepted = model.config, parameters(model.forward)
    width = setting(config, "encoder_hid_dim", "caption_channels", "joint_attention_dim", "text_embed_dim", "text_dim")
    width = width or setting(config, "cross_attention_dim")
    timestep = {"values": [500]}
    known: Inputs = {
        "timestep": timestep,
        "guidance": {"values": [3.5]} if setting(config, "guidance_embeds") else None,
    }
    if width:
        known["encoder_hidden_states"] = {"noise": [1, 7, _pair(width)[0]]}
    if pooled := setting(config, "pooled_projection_dim"):
        known["pooled_projections"] = {"noise": [1, pooled]}
    if setting(config, "num_class_embeds") or (setting(config, "num_embeds_ada_norm") and not width):
        known["class_labels"] = {"ids": [0]}
    if setting(config, "addition_embed_type") == "text_time":
        pooled = config.projection_class_embeddings_input_dim - 6 * config.addition_time_embed_dim
        known["added_cond_kwargs"] = {
            "text_embeds": {"noise": [1, pooled]},
            "time_ids": {"values": [[64, 64, 0, 0, 64, 64]]},
        }
    if setting(config, "norm_type") == "ada_norm_single":
        known["added_cond_kwargs"] = {"resolution": {"values": [[128, 128]]}, "aspect_ratio": {"values": [[1]]}}
    known |= {"img_ids": {"values": [[0, *place] for place in itertools.product(range(4), repeat=2)]}}
    known |= {"txt_ids": {"values": [[0, 0, 0]] * 7}}
    known = {name: value for name, value in known.items() if name in accepted and value is not None}
    channels = setting(config, "in_channels", default=3)
    size = max(_LATENT_SIZE, 2 ** len(setting(config, "block_out_channels", default=())))
    size = size if "timestep" in accepted else 2 * size
    shapes = [[channels, size, size], [channels, 1, size, size], [1, channels, size, size], [channels, size * size]]
    shapes = [[16, channels]] if "img_ids" in accepted else shapes
    return [{first: {"noise": [1, *shape]}, **known} for first in list(accepted)[:1] for shape in shapes]


def for_module(model: nn.Module) -> list[Inputs]:
    """For a model of the user's own, what its first layer takes."""
    layer = next(
        (each for each in model.modules() if isinstance(each, nn.Embedding | nn.Linear | nn.Conv1d | nn.Conv2d)), None
    )
    values: list[Inputs]
    if isinstance(layer, nn.Embedding):
        values = [{"ids": _ids(2, length, layer.num_embeddings)} for length in (_LENGTH, 4)]
    elif isinstance(layer, nn.Linear):
        values = [{"noise": [2, layer.in_features]}, {"noise": [2, _LENGTH, layer.in_features]}]
    elif isinstance(layer, nn.Conv2d):
        stated = getattr(model, "pretrained_cfg", {}).get("input_size", [224])[-1]  # timm's
        values = [{"noise": [1, layer.in_channels, size, size]} for size in (stated, 32, 28)]
    else:
        values = [{"noise": [1, layer.in_channels, _SAMPLES]}] if layer else []
    return [{first: value} for first in list(parameters(model.forward))[:1] for value in values]


def for_pipeline(pipeline: Any) -> list[Inputs]:
    accepted, size = parameters(pipeline.__call__), _LATENT_SIZE * getattr(pipeline, "vae_scale_factor", 1)
    known: Inputs = {"prompt": PROMPT, "num_inference_steps": 3, "output_type": "np", "height": size, "width": size}
    known |= {"num_frames": 5, "use_resolution_binning": False, "audio_length_in_s": 1.0, "class_labels": [0]}
    known |= dict.fromkeys(("image", "mask_image", "control_image"), {"image": size})  # noqa: RUF024
    return [{name: value for name, value in known.items() if name in accepted}]
