"""One weight of a layer is mapped to disk."""

from pathlib import Path

import torch
from torch import nn

from loadguard.reproductions import Wrong, tiny


def reproduce(folder: Path) -> None:
    from accelerate import init_empty_weights, load_checkpoint_and_dispatch

    eager = tiny.trained(nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4)))
    file = folder / "model.safetensors"
    tiny.write(eager.state_dict(), file)
    with init_empty_weights():
        model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4))
    places = {"0": "cpu", "1.weight": "disk", "1.bias": "cpu"}
    load_checkpoint_and_dispatch(model, str(file), device_map=places, offload_folder=str(folder / "offload"))
    if not torch.allclose(model(torch.ones(4)), eager(torch.ones(4))):
        raise Wrong("the output differs")
