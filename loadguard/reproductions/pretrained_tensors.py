"""A class computes a buffer, and adds a parameter that the checkpoint lacks."""

from pathlib import Path
from typing import Any

import torch
from torch import nn

from loadguard.reproductions import tiny


def reproduce(folder: Path) -> None:
    class Model(tiny.custom_base()):  # type: ignore[misc]
        def __init__(self, config: Any) -> None:
            super().__init__(config)
            self.proj = nn.Linear(4, 4)
            self.gate = nn.Parameter(torch.full((4,), 0.25))
            self.register_buffer("steps", torch.arange(4.0) + 0.7, persistent=False)
            self.post_init()

    eager = Model(Model.config_class())
    eager.config.save_pretrained(folder)
    tiny.write({key: value for key, value in eager.state_dict().items() if key != "gate"}, folder / "model.safetensors")
    tiny.require_same(Model.from_pretrained(folder, low_cpu_mem_usage=True), eager)
