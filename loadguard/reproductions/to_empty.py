"""A model is built on meta and given memory."""

from pathlib import Path

import torch

from loadguard.reproductions import tiny


def reproduce(folder: Path) -> None:
    eager = tiny.trained(tiny.Net())
    with torch.device("meta"):
        model = tiny.Net()
    model.to_empty(device="cpu").load_state_dict(eager.state_dict())
    tiny.require_same(model, eager)
