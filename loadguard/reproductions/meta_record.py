"""A constructor reads a schedule out of a tensor."""

from pathlib import Path

import torch

from loadguard.reproductions import Wrong


def reproduce(folder: Path) -> None:
    with torch.device("meta"):
        rates = (torch.arange(3) / 4).tolist()
    if rates != [0, 0.25, 0.5]:
        raise Wrong(f"the rates are {rates}")
