"""A class never calls `post_init()`."""

from pathlib import Path
from typing import Any

from torch import nn

from loadguard.reproductions import tiny


def reproduce(folder: Path) -> None:
    class Model(tiny.custom_base()):  # type: ignore[misc]
        def __init__(self, config: Any) -> None:
            super().__init__(config)
            self.proj = nn.Linear(4, 4)

    eager = tiny.saved(Model, folder)
    tiny.require_same(Model.from_pretrained(folder), eager)
