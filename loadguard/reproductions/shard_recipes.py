"""A buffer is sharded while the model is on meta."""

from pathlib import Path

import torch
from torch import nn

from loadguard.reproductions import Wrong
from loadguard.reproductions.ranks import as_rank


def reproduce(folder: Path) -> None:
    with as_rank(1, 2):
        from torch.distributed.tensor import Shard, distribute_tensor, init_device_mesh

        with torch.device("meta"):
            model = nn.Module()
            model.register_buffer("steps", torch.arange(4.0) + 0.375, persistent=False)
        model.steps = distribute_tensor(model.steps, init_device_mesh("cpu", (2,)), [Shard(0)])
        if model.to_empty(device="cpu").steps.to_local().tolist() != [2.375, 3.375]:
            raise Wrong("the shard of the buffer is uninitialised memory")
