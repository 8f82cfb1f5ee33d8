"""Functions that transformers has removed, under their old names and with their old parameters."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from typing import Any, TypedDict

import torch
from torch import Tensor, nn

__all__ = [
    "KwargsForCausalLM",
    "LossKwargs",
    "_expand_mask",
    "_make_causal_mask",
    "assert_device_map",
    "check_model_inputs",
    "find_pruneable_heads_and_indices",
    "get_aligned_output_features_output_indices",
    "get_device_map",
    "get_parameter_device",
    "get_parameter_dtype",
    "is_flash_attn_greater_or_equal_2_10",
    "is_flax_available",
    "is_safetensors_available",
    "is_tf_available",
    "is_torch_compile_available",
    "is_torch_fx_available",
    "is_torch_sdpa_available",
    "is_torch_tpu_available",
    "is_torchdynamo_available",
    "prune_conv1d_layer",
    "prune_layer",
    "top_k_top_p_filtering",
]


class LossKwargs(TypedDict, total=False):
    num_items_in_batch: int | None


KwargsForCausalLM = LossKwargs


def _always(*_: Any, **__: Any) -> bool:
    return True


def _never(*_: Any, **__: Any) -> bool:
    return False


is_torch_fx_available = is_torch_sdpa_available = is_torch_compile_available = _always
is_torchdynamo_available = is_safetensors_available = _always
is_tf_available = is_flax_available = is_torch_tpu_available = _never


def is_flash_attn_greater_or_equal_2_10() -> bool:
    from transformers.utils import is_flash_attn_greater_or_equal

    return bool(is_flash_attn_greater_or_equal("2.1.0"))


def check_model_inputs(func: Any = None, *, tie_last_hidden_states: bool = True) -> Any:
    from transformers.utils.generic import merge_with_config_defaults
    from transformers.utils.output_capturing import capture_outputs

    def decorate(forward: Any) -> Any:
        return merge_with_config_defaults(capture_outputs(tie_last_hidden_states=tie_last_hidden_states)(forward))

    return decorate if func is None else decorate(func)


def get_parameter_device(parameter: nn.Module) -> torch.device:
    return next(parameter.parameters()).device


def get_parameter_dtype(parameter: nn.Module) -> torch.dtype:
    dtypes = [tensor.dtype for tensor in parameter.parameters()]
    return next((dtype for dtype in dtypes if dtype.is_floating_point), dtypes[-1])


def _expand_mask(mask: Tensor, dtype: torch.dtype, tgt_len: int | None = None) -> Tensor:
    from transformers.modeling_attn_mask_utils import AttentionMaskConverter

    return AttentionMaskConverter._expand_mask(mask, dtype, tgt_len)


def _make_causal_mask(input_ids_shape: Any, dtype: torch.dtype, device: Any, past_key_values_length: int = 0) -> Tensor:
    from transformers.modeling_attn_mask_utils import AttentionMaskConverter

    return AttentionMaskConverter._make_causal_mask(input_ids_shape, dtype, device, past_key_values_length)


def find_pruneable_heads_and_indices(
    heads: Iterable[int], n_heads: int, head_size: int, already_pruned_heads: set[int]
) -> tuple[set[int], Tensor]:
    """The heads that are still to go, by their first numbers, and the features that stay."""
    going = set(heads) - already_pruned_heads
    present = [head for head in range(n_heads + len(already_pruned_heads)) if head not in already_pruned_heads]
    staying = [place for place, head in enumerate(present) if head not in going]
    return going, torch.arange(n_heads * head_size).view(n_heads, head_size)[staying].flatten()


def prune_conv1d_layer(layer: Any, index: Tensor, dim: int = 1) -> nn.Module:
    from transformers.pytorch_utils import Conv1D

    index = index.to(layer.weight.device)
    weight = layer.weight.detach().index_select(dim, index)
    pruned = Conv1D(weight.shape[1], weight.shape[0])
    pruned.weight = nn.Parameter(weight)
    pruned.bias = nn.Parameter(layer.bias.detach()[index] if dim else layer.bias.detach().clone())
    return pruned


def prune_layer(layer: nn.Module, index: Tensor, dim: int | None = None) -> nn.Module:
    from transformers.pytorch_utils import prune_linear_layer

    prune = prune_linear_layer if isinstance(layer, nn.Linear) else prune_conv1d_layer
    return prune(layer, index) if dim is None else prune(layer, index, dim)


def get_device_map(n_layers: int, devices: Sequence[int]) -> dict[int, list[int]]:
    each = math.ceil(n_layers / len(devices))
    shares = (list(range(start, min(start + each, n_layers))) for start in range(0, n_layers, each))
    return dict(zip(devices, shares, strict=False))


def assert_device_map(device_map: dict[int, list[int]], num_blocks: int) -> None:
    if sorted(block for blocks in device_map.values() for block in blocks) != list(range(num_blocks)):
        raise ValueError(f"device_map must name each of the {num_blocks} blocks once: {device_map}")


def get_aligned_output_features_output_indices(
    out_features: list[str] | None, out_indices: Sequence[int] | None, stage_names: list[str]
) -> tuple[list[str], list[int]]:
    if out_indices is None:
        out_indices = [len(stage_names) - 1] if out_features is None else list(map(stage_names.index, out_features))
    stages = [stage_names[index] for index in out_indices]
    if out_features is not None and list(out_features) != stages:
        raise ValueError(f"out_features {out_features} and out_indices {out_indices} name different stages")
    return stages, list(out_indices)


def top_k_top_p_filtering(
    logits: Tensor, top_k: int = 0, top_p: float = 1.0, filter_value: float = -math.inf, min_tokens_to_keep: int = 1
) -> Tensor:
    from transformers import TopKLogitsWarper, TopPLogitsWarper

    if top_k > 0:
        logits = TopKLogitsWarper(top_k, filter_value, min_tokens_to_keep)(None, logits)
    if 0 <= top_p <= 1:
        logits = TopPLogitsWarper(top_p, filter_value, min_tokens_to_keep)(None, logits)
    return logits
