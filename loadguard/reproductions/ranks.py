"""One rank of a job whose other ranks do not exist. torch's fake process group opens no connection."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

import torch
import torch.distributed as dist

from loadguard.reproductions import CannotRun


@contextlib.contextmanager
def as_rank(rank: int, ranks: int) -> Iterator[None]:
    if not dist.is_available() or dist.is_initialized() or torch.__version__ < "2.6":
        raise CannotRun("sharding on the CPU needs torch 2.6 with torch.distributed, and no running process group")
    from torch.testing._internal.distributed.fake_pg import FakeStore

    dist.init_process_group("fake", store=FakeStore(), rank=rank, world_size=ranks)
    try:
        yield
    finally:
        dist.destroy_process_group()
