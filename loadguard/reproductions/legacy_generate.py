"""A model prepares its own inputs, keeps its cache in tuples, and expects to inherit `generate`."""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from transformers.modeling_outputs import CausalLMOutputWithPast

from loadguard.reproductions import Wrong, tiny


def reproduce(folder: Path) -> None:
    class Summing(tiny.custom_base()):  # type: ignore[misc]
        """The next token is the sum of those before it."""

        def __init__(self, config: Any) -> None:
            super().__init__(config)
            self.scale = nn.Parameter(torch.ones(()))

        def prepare_inputs_for_generation(self, input_ids: Tensor, past_key_values: Any = None, **kwargs: Any) -> Any:
            return {
                "input_ids": input_ids[:, -1:] if past_key_values else input_ids,
                "past_key_values": past_key_values,
            }

        def forward(self, input_ids: Tensor, past_key_values: Any = None, **_: Any) -> Any:
            total = input_ids.sum(1, keepdim=True) + (past_key_values[0][0] if past_key_values else 0)
            logits = nn.functional.one_hot(total, 32) * self.scale
            return CausalLMOutputWithPast(logits=logits, past_key_values=((total, total),))

    tokens = Summing(Summing.config_class()).generate(torch.tensor([[1, 2]]), max_new_tokens=3).tolist()
    if tokens != [[1, 2, 3, 6, 12]]:
        raise Wrong(f"the tokens are {tokens}")
