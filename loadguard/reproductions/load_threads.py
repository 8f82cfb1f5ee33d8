"""A second load runs while the first is building in float16."""

import threading
from pathlib import Path
from typing import Any

import torch
from torch import nn

from loadguard.reproductions import Wrong, tiny


def reproduce(folder: Path) -> None:
    first_is_building, second_is_done = threading.Event(), threading.Event()
    is_armed = False

    class Model(tiny.custom_base()):  # type: ignore[misc]
        def __init__(self, config: Any) -> None:
            super().__init__(config)
            if is_armed and threading.current_thread() is not second:
                first_is_building.set()
                second_is_done.wait(0.5)  # runs out if the second load has to wait its turn
            self.proj = nn.Linear(4, 4)
            self.post_init()

    def load_second() -> None:
        first_is_building.wait(10)
        try:
            loaded.append(Model.from_pretrained(folder))
            seen.append(torch.get_default_dtype())
        finally:
            second_is_done.set()

    tiny.saved(Model, folder)
    loaded: list[nn.Module] = []
    seen: list[torch.dtype] = []
    second, is_armed = threading.Thread(target=load_second), True
    second.start()
    first = Model.from_pretrained(folder, torch_dtype=torch.float16)
    second.join()
    dtypes = [first.proj.weight.dtype, *(model.proj.weight.dtype for model in loaded), *seen]
    if dtypes != [torch.float16, torch.float32, torch.float32]:
        raise Wrong(f"the two models and the second thread's default are {dtypes}")
