"""Methods that PreTrainedModel has lost, under their old names and with their old parameters."""

from __future__ import annotations

from typing import Any

import torch
import transformers
from torch import Tensor


def _additive(mask: Tensor, dtype: torch.dtype) -> Tensor:
    if mask.dim() not in (2, 3, 4):
        raise ValueError(f"an attention mask has 2 or 3 dimensions, and this one has the shape {tuple(mask.shape)}")
    mask = mask[:, None, None] if mask.dim() == 2 else mask[:, None] if mask.dim() == 3 else mask
    return (1.0 - mask.to(dtype)) * torch.finfo(dtype).min


def _causal(input_shape: Any, attention_mask: Tensor, device: Any = None) -> Tensor:
    queries, keys = input_shape[1], attention_mask.shape[1]
    visible = attention_mask.new_ones(queries, keys).tril(keys - queries)
    return visible * attention_mask[:, None, None, :]


create_extended_attention_mask_for_decoder = staticmethod(_causal)


def get_extended_attention_mask(
    self: Any, attention_mask: Tensor, input_shape: Any, device: Any = None, dtype: torch.dtype | None = None
) -> Tensor:
    if attention_mask.dim() == 2 and getattr(self.config, "is_decoder", False):
        attention_mask = _causal(input_shape, attention_mask)
    return _additive(attention_mask, dtype or self.dtype)


def invert_attention_mask(self: Any, encoder_attention_mask: Tensor) -> Tensor:
    return _additive(encoder_attention_mask, self.dtype)


def _convert_head_mask_to_5d(self: Any, head_mask: Tensor, num_hidden_layers: int) -> Tensor:
    """To (layer, batch, head, query, key)."""
    if head_mask.dim() == 1:
        head_mask = head_mask.expand(num_hidden_layers, -1)
    return (head_mask[:, None, :, None, None] if head_mask.dim() == 2 else head_mask).to(self.dtype)


def get_head_mask(
    self: Any, head_mask: Tensor | None, num_hidden_layers: int, is_attention_chunked: bool = False
) -> Any:
    if head_mask is None:
        return [None] * num_hidden_layers
    head_mask = _convert_head_mask_to_5d(self, head_mask, num_hidden_layers)
    return head_mask[..., None] if is_attention_chunked else head_mask


def _tie_or_clone_weights(self: Any, output_embeddings: Any, input_embeddings: Any) -> None:
    output_embeddings.weight = input_embeddings.weight


def cache_in(outputs: Any) -> tuple[str, Any]:
    """(name, value) of the state that a forward pass returned for the next one."""
    held = dict(outputs.items())
    names = ("past_key_values", "cache", "cache_params", "state", "mems", "past_buckets_states")
    return next(((name, held[name]) for name in names if name in held), ("", None))


def _extract_past_from_model_output(self: Any, outputs: Any, standardize_cache_format: bool | None = None) -> Any:
    """It returned the cache until 4.41, and its name too from 4.42. Only the earlier callers pass the second value."""
    name, cache = cache_in(outputs)
    if standardize_cache_format is None:
        return name if name in ("cache_params", "state") else "past_key_values", cache
    if standardize_cache_format and hasattr(self, "_convert_to_standard_cache"):
        return self._convert_to_standard_cache(cache, batch_size=outputs.logits.shape[0])
    return cache


def _get_logits_warper(self: Any, generation_config: Any, device: Any = None) -> Any:
    """`_get_logits_processor` now returns the warpers too."""
    return transformers.LogitsProcessorList()


def _flash_attn_2_can_dispatch(self: Any, is_init_check: bool = False) -> bool:
    return self._flash_attn_can_dispatch(2, is_init_check)


def _init_backbone(self: Any, config: Any) -> None:
    self.config = config
    self._init_transformers_backbone()
