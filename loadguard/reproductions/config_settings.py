"""A config has its `rope_theta` where the other generation of transformers keeps it."""

from pathlib import Path

from loadguard.reproductions import Wrong


def reproduce(folder: Path) -> None:
    import transformers

    if transformers.__version__.startswith("4."):
        saved: dict[str, object] = {"rope_parameters": {"rope_type": "default", "rope_theta": 12345.0}}
        theta = transformers.LlamaConfig.from_dict(saved).rope_theta
    else:
        saved = {"attn_config": {"rope_theta": 12345.0}, "transformers_version": "4.57.6"}
        theta = transformers.DbrxConfig.from_dict(saved).rope_parameters["rope_theta"]
    if theta != 12345:
        raise Wrong(f"rope_theta is {theta}, and 12345 was saved")
