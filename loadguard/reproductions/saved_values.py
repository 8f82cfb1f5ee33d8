"""A model is saved while accelerate has offloaded its weights."""

from pathlib import Path

import torch

from loadguard.reproductions import tiny


def reproduce(folder: Path) -> None:
    from accelerate import cpu_offload

    eager, offloaded = tiny.clip_text(), tiny.clip_text()
    offloaded.load_state_dict(eager.state_dict())
    cpu_offload(offloaded, torch.device("cpu")).save_pretrained(folder)
    tiny.require_same(type(eager).from_pretrained(folder), eager)
