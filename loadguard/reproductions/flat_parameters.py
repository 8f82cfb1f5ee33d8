"""FullyShardedDataParallel gives a meta model memory, and the load never comes."""

import warnings
from pathlib import Path

import torch
from torch import nn

from loadguard.report import LoadError
from loadguard.reproductions import Wrong, tiny
from loadguard.reproductions.ranks import as_rank


def reproduce(folder: Path) -> None:
    with as_rank(0, 1), warnings.catch_warnings():
        from torch.distributed.fsdp import FullyShardedDataParallel

        warnings.simplefilter("ignore")
        model = FullyShardedDataParallel(
            tiny.on_meta(lambda: nn.Sequential(nn.Linear(4, 4))),
            device_id=torch.device("cpu"),
            param_init_fn=lambda module: module.to_empty(device="cpu", recurse=False),
        )
        try:
            model(torch.ones(1, 4))
        except LoadError:
            return
    raise Wrong("forward ran on uninitialised weights")
