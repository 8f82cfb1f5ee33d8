"""A layer that was never loaded is given a real input."""

from pathlib import Path

import torch

from loadguard import LoadError
from loadguard.reproductions import Wrong


def reproduce(folder: Path) -> None:
    layer = torch.nn.Linear(4, 4, bias=False, device="meta")
    try:
        layer(torch.ones(4))
    except LoadError:
        return
    raise Wrong("a meta weight gave an output")
