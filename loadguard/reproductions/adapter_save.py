"""An adapter is saved from a state dict that has none of its tensors."""

from pathlib import Path

from torch import nn

from loadguard import LoadError
from loadguard.reproductions import Wrong


def reproduce(folder: Path) -> None:
    from peft import LoraConfig, get_peft_model

    base = nn.Sequential(nn.Linear(4, 4))
    state = base.state_dict()
    try:
        get_peft_model(base, LoraConfig(r=2, target_modules=["0"])).save_pretrained(str(folder), state_dict=state)
    except LoadError:
        return
    raise Wrong("an empty adapter is saved")
