"""`_init_weights` writes through `.data`."""

from pathlib import Path
from typing import Any

import torch
from torch import nn

from loadguard.reproductions import tiny


def reproduce(folder: Path) -> None:
    class Model(tiny.custom_base()):  # type: ignore[misc]
        def __init__(self, config: Any) -> None:
            super().__init__(config)
            self.decay = nn.Parameter(torch.zeros(4))
            self.register_buffer("steps", torch.zeros(4), persistent=False)
            self.post_init()

        def _init_weights(self, module: nn.Module) -> None:
            self.decay.data.fill_(-1.0)
            self.steps.zero_()

    eager = tiny.saved(Model, folder)
    tiny.require_same(Model.from_pretrained(folder), eager)
