"""A LoRA has two ranks and no alphas, so each of its layers has the scale 1."""

from pathlib import Path

from loadguard.reproductions import Wrong, tiny


def reproduce(folder: Path) -> None:
    from diffusers import StableDiffusionPipeline
    from peft import get_peft_model_state_dict

    adapted, model = tiny.unet(), tiny.unet()
    ranks = {"mid_block.attentions.0.transformer_blocks.0.attn1.to_q": 1}
    adapted.add_adapter(tiny.lora(target_modules=["to_q", "to_k", "to_v"], rank_pattern=ranks))
    state = {f"unet.{key}": value for key, value in get_peft_model_state_dict(adapted).items()}
    StableDiffusionPipeline.load_lora_into_unet(state, None, model)
    scales = {scale for layer in model.modules() if hasattr(layer, "lora_A") for scale in layer.scaling.values()}
    if scales != {1}:
        raise Wrong(f"the scales are {sorted(scales)}")
