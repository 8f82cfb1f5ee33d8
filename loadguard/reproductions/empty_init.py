"""A model is built under Lightning's `empty_init`, and the checkpoint lacks its head."""

from importlib import import_module
from importlib.util import find_spec
from pathlib import Path

import torch
from torch import nn

from loadguard.reproductions import Wrong


def reproduce(folder: Path) -> None:
    lightning = import_module("lightning" if find_spec("lightning") else "lightning_fabric")
    body = nn.Sequential(nn.Linear(4, 4))
    with lightning.Fabric(accelerator="cpu", devices=1).init_module(empty_init=True):
        model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 2))
        nn.init.constant_(model[1].bias, 0.375)
    model.load_state_dict(body.state_dict(), strict=False)
    if not torch.equal(model[1].bias, torch.full((2,), 0.375)):
        raise Wrong("the head is uninitialised memory")
