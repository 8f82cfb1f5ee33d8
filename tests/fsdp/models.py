"""Tiny real models, each with an eagerly built twin and a batch per rank."""

import copy

import torch
import transformers
from torch import nn

from loadguard.reproductions import tiny

# Odd sizes, so that the shards are uneven.
LLAMA = {**tiny.TEXT, "vocab_size": 63, "intermediate_size": 15}
LLAMA |= {"num_hidden_layers": 2, "tie_word_embeddings": True, "use_cache": False}


class Custom(tiny.custom_base()):
    """Its `_init_weights` knows nothing of its buffers or its attribute."""

    def __init__(self, config):
        super().__init__(config)
        self.embed = nn.Embedding(63, 4)
        self.layers = nn.ModuleList([nn.Linear(4, 4), nn.Linear(4, 4)])
        self.gate = nn.Linear(4, 1)  # one row, so rank 1's shard is empty
        self.register_buffer("steps", torch.arange(4.0) / 3 + 0.7, persistent=False)
        self.register_buffer("offset", torch.zeros(4))
        self.scale = torch.full((4,), 1.5)
        self.post_init()

    def forward(self, input_ids, labels):
        hidden = self.embed(input_ids)
        hidden = (hidden * self.steps * self.scale + self.offset).to(hidden.dtype)
        for layer in self.layers:
            hidden = layer(hidden).tanh()
        return {"loss": (self.gate(hidden)[..., 0] - labels).square().mean()}


def build(kind):
    if kind == "llama":
        return transformers.LlamaForCausalLM(transformers.LlamaConfig(**LLAMA))
    return transformers.CLIPModel(tiny.clip_config()) if kind == "clip" else Custom(Custom.config_class())


def on_meta(kind):
    with torch.device("meta"):
        return build(kind)


def eager(kind):
    """The same trained model on every rank."""
    torch.manual_seed(1)
    model = tiny.trained(build(kind))
    if kind == "custom":
        model.offset += 0.25
    return model.train()


def loss_of(model, rank):
    generator = torch.Generator().manual_seed(rank)
    ids = torch.randint(2, 63, (2, 6), generator=generator)
    if isinstance(model, transformers.CLIPModel):
        pixels = torch.randn(2, 3, 8, 8, generator=generator)
        return model(input_ids=ids, pixel_values=pixels, return_loss=True).loss
    return model(input_ids=ids, labels=ids)["loss"]


def step_in_one_process(model, ranks, compute_dtype=None):
    """One step on the mean gradient of all the ranks' batches. Returns each batch's loss."""
    copies = [copy.deepcopy(model) for _ in range(ranks)]
    losses = []
    for rank, worker in enumerate(copies):
        for parameter in worker.parameters() if compute_dtype else ():
            parameter.data = parameter.data.to(compute_dtype)
        losses.append(loss_of(worker, rank))
        losses[-1].backward()
    for parameter, *others in zip(model.parameters(), *(worker.parameters() for worker in copies), strict=True):
        parameter.grad = sum(other.grad.to(parameter.dtype) for other in others) / ranks
    torch.optim.SGD(model.parameters(), lr=0.5, foreach=False).step()
    return losses
