"""`_init_weights`, not the constructor, fills a buffer."""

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
            self.register_buffer("steps", torch.zeros(4), persistent=False)
            self.post_init()

        def _init_weights(self, module: nn.Module) -> None:
            self.steps.copy_(torch.arange(4.0))

    eager = Model(Model.config_class())
    with torch.device("meta"):
        model = Model(Model.config_class())
    model.load_state_dict(eager.state_dict(), assign=True)
    tiny.require_same(model, eager)
