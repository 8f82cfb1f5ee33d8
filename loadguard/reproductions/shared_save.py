"""A layer is held under two names, and the class does not declare it."""

from pathlib import Path
from typing import Any

from torch import nn

from loadguard.reproductions import tiny


def reproduce(folder: Path) -> None:
    from diffusers import ConfigMixin, ModelMixin

    def hold_twice(model: Any) -> None:
        model.embed = nn.Linear(4, 4)
        model.vision = nn.ModuleDict({"embed": model.embed})

    class Encoder(tiny.custom_base()):  # type: ignore[misc]
        def __init__(self, config: Any) -> None:
            super().__init__(config)
            hold_twice(self)
            self.post_init()

    class Denoiser(ModelMixin, ConfigMixin):
        config_name = "config.json"

        def __init__(self) -> None:
            super().__init__()
            self.register_to_config()
            hold_twice(self)

    for name, eager in (("encoder", Encoder(Encoder.config_class())), ("denoiser", Denoiser())):
        tiny.trained(eager).save_pretrained(folder / name)
        tiny.require_same(type(eager).from_pretrained(folder / name), eager)
