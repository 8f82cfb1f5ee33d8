"""Tiny checkpoints, and edits of them."""

import json
from pathlib import Path

import safetensors.torch as safetensors
import torch
import transformers

from loadguard.reproductions import tiny

SIZES = {"vocab_size": 64, "hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 24}


def saved(family, head="ForCausalLM", dtype=torch.float32, **settings):
    torch.manual_seed(0)
    config = getattr(transformers, f"{family}Config")(**SIZES | settings)
    tiny.trained(getattr(transformers, family + head)(config)).to(dtype).save_pretrained(family.lower())
    return Path(family.lower())


def edit_weights(path, change):
    weights = {name: tensor.clone() for name, tensor in safetensors.load_file(path).items()}
    change(weights)
    safetensors.save_file(weights, path, metadata={"format": "pt"})


def edit_json(path, **fields):
    path.write_text(json.dumps(json.loads(path.read_text()) | fields))


def by_name(outcome, title="findings"):
    return {finding["name"]: finding for finding in outcome.json[title]}
