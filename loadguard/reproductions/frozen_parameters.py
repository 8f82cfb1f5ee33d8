"""A constructor freezes a layer."""

from pathlib import Path
from typing import Any

from torch import nn

from loadguard.reproductions import Wrong, tiny


def reproduce(folder: Path) -> None:
    class Model(tiny.custom_base()):  # type: ignore[misc]
        def __init__(self, config: Any) -> None:
            super().__init__(config)
            self.frozen = nn.Linear(4, 4).requires_grad_(False)
            self.post_init()

    tiny.saved(Model, folder)
    if Model.from_pretrained(folder).frozen.weight.requires_grad:
        raise Wrong("frozen.weight is trainable")
