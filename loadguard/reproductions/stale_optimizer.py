"""An optimizer is made while the model is on meta."""

from pathlib import Path

import torch
from torch import nn

from loadguard.reproductions import Wrong, tiny


def reproduce(folder: Path) -> None:
    model = tiny.on_meta(lambda: nn.Linear(2, 1, bias=False))
    optimizer = torch.optim.SGD(model.parameters(), lr=1)
    model.load_state_dict({"weight": torch.zeros(1, 2)}, assign=True)
    with torch.enable_grad():
        model(torch.ones(2)).backward()
    optimizer.step()
    if not model.weight.any():
        raise Wrong("the step changed no weight")
