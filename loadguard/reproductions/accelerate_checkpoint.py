"""A model that was built on meta is filled by accelerate."""

from pathlib import Path

import torch

from loadguard.reproductions import tiny


def reproduce(folder: Path) -> None:
    from accelerate import load_checkpoint_in_model

    eager = tiny.trained(tiny.Net())
    tiny.write(eager.state_dict(), folder / "model.safetensors")
    with torch.device("meta"):
        model = tiny.Net()
    load_checkpoint_in_model(model, str(folder / "model.safetensors"), device_map={"": "cpu"})
    tiny.require_same(model, eager)
