"""Two removed caches of a fixed size, which the models that use them build and index themselves."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from transformers.cache_utils import Cache

from loadguard.catalogue.legacy import HAS_LAYERED_CACHES
from loadguard.gates import holds
from loadguard.patches.legacy.custom_code import CustomCode


def is_hybrid(code: CustomCode) -> bool:
    """Whether its own layers were written for the HybridCache of before 4.54."""
    is_used = "HybridCache" in code.reads and "sliding_window" in code.strings
    return is_used and "_supports_cache_class" in code.defines and holds(HAS_LAYERED_CACHES)


class HybridCache(Cache):
    """Full-length layers beside layers that hold a sliding window. A layer says which it is when it first writes."""

    is_compileable = False
    max_cache_len = 0  # a property in some releases of the base class

    def __init__(
        self,
        config: Any,
        max_batch_size: int | None = None,
        max_cache_len: int | None = None,
        device: Any = None,
        dtype: Any = None,
        **_: Any,
    ) -> None:
        self.layers: list[Any] = []
        self.max_cache_len = max_cache_len or config.max_position_embeddings
        self.key_cache: dict[int, Tensor] = {}
        self.value_cache: dict[int, Tensor] = {}
        self.length = 0

    def __len__(self) -> int:
        return len(self.key_cache)

    def __bool__(self) -> bool:
        return True

    def get_seq_length(self, layer_idx: int = 0) -> int:
        return self.length

    def get_max_cache_shape(self, layer_idx: int = 0) -> int:
        return self.max_cache_len

    get_max_length = get_max_cache_shape

    def update(self, key_states: Tensor, value_states: Tensor, layer_idx: int, cache_kwargs: Any) -> tuple[Tensor, ...]:
        positions = cache_kwargs["cache_position"]
        size = min(cache_kwargs.get("sliding_window") or self.max_cache_len, self.max_cache_len)
        self.length = int(positions[-1]) + 1
        visible = []
        for held, states in ((self.key_cache, key_states), (self.value_cache, value_states)):
            if layer_idx not in held:
                held[layer_idx] = states.new_zeros(*states.shape[:2], size, states.shape[3])
            if self.length <= size:
                held[layer_idx] = held[layer_idx].index_copy(2, positions, states)
            else:
                earlier = held[layer_idx][:, :, : self.length - len(positions)]
                held[layer_idx] = torch.cat([earlier, states], dim=2)[:, :, -size:]
            visible.append(states if len(positions) > size else held[layer_idx])
        return tuple(visible)

    def reorder_cache(self, beam_idx: Tensor) -> None:
        for held in (self.key_cache, self.value_cache):
            held.update({layer: states[beam_idx.to(states.device)] for layer, states in held.items()})


class MambaCache:
    """The convolution window and the recurrent state of each layer."""

    def __init__(
        self,
        config: Any,
        batch_size: int | None = None,
        dtype: torch.dtype = torch.float16,
        device: Any = None,
        max_batch_size: int | None = None,
    ) -> None:
        self.dtype, self.conv_kernel_size = dtype, config.conv_kernel
        self.batch_size = self.max_batch_size = batch_size or max_batch_size
        shape = (config.num_hidden_layers, self.batch_size, config.intermediate_size)
        self.conv_states = [
            torch.zeros(*shape[1:], config.conv_kernel, dtype=dtype, device=device) for _ in range(shape[0])
        ]
        self.ssm_states = [
            torch.zeros(*shape[1:], config.state_size, dtype=dtype, device=device) for _ in range(shape[0])
        ]

    def update_conv_state(self, layer_idx: int, new_conv_state: Tensor, cache_position: Tensor) -> Tensor:
        window = self.conv_states[layer_idx].to(new_conv_state.device).roll(-1, dims=-1)
        window[:, :, cache_position.clamp(0, self.conv_kernel_size - 1)] = new_conv_state.to(window.dtype)
        self.conv_states[layer_idx] = window
        return window

    def update_ssm_state(self, layer_idx: int, new_ssm_state: Tensor) -> Tensor:
        self.ssm_states[layer_idx] = new_ssm_state
        return new_ssm_state

    def reset(self) -> None:
        for state in (*self.conv_states, *self.ssm_states):
            state.zero_()
