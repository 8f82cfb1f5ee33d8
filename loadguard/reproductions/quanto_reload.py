"""A model that was built on meta is quantized, and takes quantized weights."""

from pathlib import Path

import torch
from torch import nn

from loadguard.reproductions import Wrong, tiny


def _build() -> nn.Module:
    return nn.Sequential(tiny.Net(), nn.Linear(6, 6))


def reproduce(folder: Path) -> None:
    from optimum import quanto

    eager = tiny.trained(_build())
    quanto.quantize(eager, weights=quanto.qint8)
    quanto.freeze(eager)
    with torch.device("meta"):
        model = _build()
    if hasattr(quanto, "quantization_map"):
        quanto.requantize(model, eager.state_dict(), quanto.quantization_map(eager))
    else:
        quanto.quantize(model, weights=quanto.qint8)
        model.to_empty(device="cpu").load_state_dict(eager.state_dict(), assign=True)
    if not torch.equal(model[0].steps, eager[0].steps):
        raise Wrong("0.steps differs")
