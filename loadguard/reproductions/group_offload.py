"""A second model is offloaded to the folder that the first one used."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from torch import nn

from loadguard.reproductions import CannotRun, Wrong, tiny


@contextlib.contextmanager
def _cpu_as_accelerator() -> Iterator[None]:
    """Up to diffusers 0.37, group offload does not start on a machine that has none."""
    if not hasattr(torch, "accelerator"):
        yield
        return
    with mock.patch.object(torch.accelerator, "current_accelerator", return_value=torch.device("cpu")):
        yield


def offload(model: Any, folder: Path, offload_type: str = "leaf_level", **options: Any) -> Any:
    import diffusers
    from packaging.version import Version

    if Version(diffusers.__version__) < Version("0.34"):
        raise CannotRun("this diffusers has no group offload to disk")
    from diffusers.hooks import apply_group_offloading

    with _cpu_as_accelerator():
        cpu = torch.device("cpu")
        apply_group_offloading(model, cpu, offload_type=offload_type, offload_to_disk_path=str(folder), **options)
    return model


def reproduce(folder: Path) -> None:
    first, second = (tiny.trained(nn.Sequential(nn.Linear(4, 4))) for _ in range(2))
    expected = second(torch.ones(4))
    offload(first, folder)
    if not torch.allclose(offload(second, folder)(torch.ones(4)), expected):
        raise Wrong("the second model runs with the weights of the first")
