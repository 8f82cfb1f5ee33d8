"""A parameter's name starts with the base model's prefix."""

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
            self.core_scale = nn.Parameter(torch.ones(4))
            self.post_init()

    eager = tiny.saved(Model, folder)
    tiny.require_same(Model.from_pretrained(folder), eager)
