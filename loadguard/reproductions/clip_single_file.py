"""`from_single_file` builds the text encoder of Stable Diffusion 1."""

from pathlib import Path

from loadguard.reproductions import CannotRun, tiny


def reproduce(folder: Path) -> None:
    from diffusers.loaders import single_file_utils

    if not hasattr(single_file_utils, "create_diffusers_clip_model_from_ldm"):
        raise CannotRun("this diffusers builds text encoders from a hub config only")
    eager = tiny.clip_text()
    eager.config.save_pretrained(folder)
    state = tiny.with_text_level(eager.state_dict())
    checkpoint = {f"cond_stage_model.transformer.{key}": value for key, value in state.items()}
    model = single_file_utils.create_diffusers_clip_model_from_ldm(type(eager), checkpoint, config=str(folder))
    tiny.require_same(model, eager)
