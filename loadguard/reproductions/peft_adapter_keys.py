"""An adapter was saved with a level that the text encoder does not have."""

import copy
from pathlib import Path

from loadguard.reproductions import tiny


def reproduce(folder: Path) -> None:
    from peft import LoraConfig, get_peft_model, get_peft_model_state_dict, set_peft_model_state_dict

    eager = tiny.trained(get_peft_model(tiny.clip_text(), LoraConfig(r=2, target_modules=["q_proj"])))
    model = copy.deepcopy(eager)
    for name, parameter in model.named_parameters():
        if "lora_" in name:
            parameter.data.zero_()
    adapter = {}
    for key, value in get_peft_model_state_dict(eager).items():
        has_level = ".text_model." in key
        adapter[key.replace(".text_model.", ".") if has_level else key.replace(".encoder.", ".text_model.encoder.")] = (
            value
        )
    set_peft_model_state_dict(model, adapter)
    tiny.require_same(model, eager)
