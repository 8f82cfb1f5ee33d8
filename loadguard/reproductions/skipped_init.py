"""One thread initialises a tensor while another builds a model to load."""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch
from torch import nn

from loadguard.reproductions import Wrong


def reproduce(folder: Path) -> None:
    from transformers import modeling_utils

    no_init_weights = getattr(modeling_utils, "init", modeling_utils).no_init_weights
    with ThreadPoolExecutor(1) as pool, no_init_weights():
        tensor = pool.submit(lambda: nn.init.normal_(torch.zeros(4))).result()
    if tensor is None or not tensor.any():
        raise Wrong("the other thread's tensor was not initialised")
