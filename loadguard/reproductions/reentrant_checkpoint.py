"""A trainable layer is checkpointed in the reentrant form, behind an input that needs no gradient."""

import warnings
from pathlib import Path

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from loadguard.reproductions import Wrong


def reproduce(folder: Path) -> None:
    adapter, head = nn.Linear(2, 2), nn.Linear(2, 1)
    with torch.enable_grad(), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        head(checkpoint(adapter, torch.ones(2), use_reentrant=True)).backward()
    if adapter.weight.grad is None:
        raise Wrong("the checkpointed layer has no gradient")
