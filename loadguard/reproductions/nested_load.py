"""A constructor loads a backbone whose weights the outer checkpoint lacks."""

from pathlib import Path
from typing import Any

from torch import nn

from loadguard.reproductions import Wrong, tiny


def reproduce(folder: Path) -> None:
    backbone = tiny.clip_text()
    backbone.save_pretrained(folder / "backbone")

    class Model(tiny.custom_base()):  # type: ignore[misc]
        def __init__(self, config: Any) -> None:
            super().__init__(config)
            self.backbone = type(backbone).from_pretrained(folder / "backbone")
            if any(parameter.is_meta for parameter in self.backbone.parameters()):
                raise Wrong("the backbone is on meta")
            self.score = nn.Linear(16, 2)
            self.post_init()

    eager = Model(Model.config_class())
    eager.config.save_pretrained(folder)
    tiny.write(eager.score.state_dict(prefix="score."), folder / "model.safetensors")
    tiny.require_same(Model.from_pretrained(folder, low_cpu_mem_usage=True), eager)
