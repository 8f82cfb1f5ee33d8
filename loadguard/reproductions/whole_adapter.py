"""The file of an adapter has lost one of its tensors."""

from pathlib import Path

from loadguard.report import LoadError
from loadguard.reproductions import Wrong, tiny


def reproduce(folder: Path) -> None:
    from peft import PeftModel, get_peft_model, get_peft_model_state_dict

    adapted = get_peft_model(tiny.clip_text(), tiny.lora())
    adapted.save_pretrained(folder)
    state = get_peft_model_state_dict(adapted)
    tiny.write({key: value for key, value in state.items() if "lora_A" in key}, folder / "adapter_model.safetensors")
    base = tiny.clip_text()
    names = list(base.state_dict())
    try:
        PeftModel.from_pretrained(base, folder)
    except LoadError:
        if list(base.state_dict()) == names:
            return
    raise Wrong("the model has half an adapter")
