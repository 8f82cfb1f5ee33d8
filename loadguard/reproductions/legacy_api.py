"""A forward pass asks a cache for its capacity, and a constructor asks a config for its `rope_theta`."""

from pathlib import Path
from typing import Any

import transformers

from loadguard.reproductions import Wrong


def reproduce(folder: Path) -> None:
    class Model(transformers.PreTrainedModel):
        def __init__(self, config: Any) -> None:
            super().__init__(config)
            self.theta = getattr(config, "rope_theta", 10000.0)

        def forward(self, past: Any = None) -> Any:
            return transformers.DynamicCache.from_legacy_cache(past).get_max_length()

    model = Model(transformers.LlamaConfig(rope_theta=1e6))
    if (model.theta, model()) != (1e6, None):
        raise Wrong(f"rope_theta is {model.theta}, and the capacity is {model()}")
