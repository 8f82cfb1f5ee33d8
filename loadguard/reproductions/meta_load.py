"""A state dict is loaded into a model that is on meta."""

from pathlib import Path

import torch

from loadguard.reproductions import tiny


def reproduce(folder: Path) -> None:
    eager = tiny.trained(tiny.Net())
    with torch.device("meta"):
        model = tiny.Net()
    model.load_state_dict(eager.state_dict(), assign=True)
    tiny.require_same(model, eager)
