"""Load a Llama into FSDP shards without any rank holding all of it, and train it for one step.

    torchrun --nproc-per-node=2 --master-addr=127.0.0.1 examples/fsdp.py FOLDER

It runs on the CPU. If FOLDER does not exist, a tiny checkpoint is written there first.
"""

from __future__ import annotations

import argparse
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_model_state_dict, set_model_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from transformers import LlamaConfig, LlamaForCausalLM

import loadguard

DEVICE = "cpu"
VOCABULARY = 101


def build() -> LlamaForCausalLM:
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4}
    return LlamaForCausalLM(LlamaConfig(vocab_size=VOCABULARY, tie_word_embeddings=True, **sizes))


def load(checkpoint: Path) -> LlamaForCausalLM:
    loadguard.install()  # before the build, which it records
    with torch.device("meta"):
        model = build()

    mesh = init_device_mesh(DEVICE, (dist.get_world_size(),))
    for layer in model.model.layers:
        fully_shard(layer, mesh=mesh)
    fully_shard(model, mesh=mesh)  # the tied embedding and head must be in one group

    # No checkpoint has the rotary table. Without loadguard it is uninitialised memory from here on.
    model.to_empty(device=DEVICE)

    state = get_model_state_dict(model)
    dcp.load(state, checkpoint_id=checkpoint)
    set_model_state_dict(model, state)
    return model


def train_step(model: LlamaForCausalLM, ids: torch.Tensor) -> float:
    optimizer = torch.optim.AdamW(model.parameters())
    loss = model(input_ids=ids, labels=ids).loss
    loss.backward()
    optimizer.step()
    return loss.item()


def main() -> None:
    parser = argparse.ArgumentParser(description="Load a sharded Llama and train it for one step.")
    parser.add_argument("folder", type=Path, help="a torch.distributed.checkpoint folder")
    folder = parser.parse_args().folder

    dist.init_process_group("gloo")
    rank = dist.get_rank()
    torch.manual_seed(rank)
    if rank == 0 and not folder.exists():
        dcp.save(build().state_dict(), checkpoint_id=folder, no_dist=True)
    dist.barrier()

    model = load(folder)
    held = sum(parameter.to_local().numel() for parameter in model.parameters())
    loss = train_step(model, torch.randint(VOCABULARY, (2, 8), device=DEVICE))
    print(f"rank {rank}: holds {held} of {model.num_parameters()} parameters, loss {loss:.4f}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
