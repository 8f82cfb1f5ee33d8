"""A checkpoint has none of the model's weights."""

from pathlib import Path

from loadguard import LoadError
from loadguard.reproductions import Wrong, tiny


def reproduce(folder: Path) -> None:
    eager = tiny.vae()
    eager.save_config(folder)
    tiny.write({"other.weight": eager.decoder.conv_out.weight}, folder / "diffusion_pytorch_model.safetensors")
    try:
        type(eager).from_pretrained(folder, low_cpu_mem_usage=False)
    except LoadError:
        return
    raise Wrong("a model with none of its weights was returned")
