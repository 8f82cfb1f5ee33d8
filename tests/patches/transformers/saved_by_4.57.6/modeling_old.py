"""A model in the style of a `trust_remote_code` repository for transformers 4."""

import torch
from torch import nn
from transformers import PretrainedConfig, PreTrainedModel
from transformers.modeling_outputs import BaseModelOutput


class OldConfig(PretrainedConfig):
    model_type = "old"
    hidden_size = 4


class OldModel(PreTrainedModel):
    config_class = OldConfig
    _tied_weights_keys = ["head.weight"]  # noqa: RUF012

    def __init__(self, config):
        super().__init__(config)
        self.embed = nn.Embedding(64, 4)
        self.head = nn.Linear(4, 64, bias=False)
        self.gain = nn.Parameter(torch.ones(4))
        self.register_buffer("inv_freq", 1 / (torch.arange(4.0) + 2), persistent=False)
        self.slopes = torch.tensor([rate.item() for rate in torch.arange(4) / 8])
        self.init_weights()

    def _init_weights(self, module):
        if module is self:
            self.gain.data.fill_(1)
            self.embed.weight.data.normal_(std=0.02)

    def get_input_embeddings(self):
        return self.embed

    def get_output_embeddings(self):
        return self.head

    def forward(self, input_ids, **options):
        return BaseModelOutput(self.embed(input_ids) * self.gain * self.inv_freq + self.slopes)
