"""A head and its base model each have a `pooler`."""

from pathlib import Path
from typing import Any

from torch import nn

from loadguard.reproductions import tiny


def reproduce(folder: Path) -> None:
    class Model(tiny.custom_base()):  # type: ignore[misc]
        def __init__(self, config: Any) -> None:
            super().__init__(config)
            self.core = nn.ModuleDict({"pooler": nn.Linear(4, 4)})
            self.pooler = nn.Linear(4, 4)
            self.post_init()

    eager = tiny.saved(Model, folder)
    tiny.require_same(Model.from_pretrained(folder), eager)
