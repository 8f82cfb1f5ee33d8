"""Convert a module that reshapes by a product of its input's sizes, as attention layers do."""

from __future__ import annotations

from pathlib import Path


def reproduce(folder: Path) -> None:
    import coremltools as ct
    import torch

    class Flatten(torch.nn.Module):
        def forward(self, x: torch.Tensor) -> torch.Tensor:
            return x.view(x.size(0) * x.size(1), -1)

    traced = torch.jit.trace(Flatten().eval(), torch.ones(2, 3, 4))
    ct.convert(traced, inputs=[ct.TensorType("x", (2, 3, 4))], convert_to="milinternal")
