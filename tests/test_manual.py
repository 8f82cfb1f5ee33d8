"""The manual's examples run as they are written, and its errors are real. `...` in an error stands for any text."""

import re
from pathlib import Path

import pytest

import loadguard

torch = pytest.importorskip("torch")
peft = pytest.importorskip("peft")
diffusers = pytest.importorskip("diffusers")

from loadguard.reproductions import tiny  # noqa: E402

ROOT = Path(__file__).parents[1]
EXAMPLE = re.compile(r"```python\n(.*?)```(?:\n\n(?:[^`#]*\n\n)?```text\nLoadError: (.*?)\n```)?", re.DOTALL)


def saved_as(model, folder, state):
    model.save_pretrained(folder)
    tiny.write(state, next(folder.glob("*.safetensors")))


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    """What the examples load."""
    folder = tmp_path_factory.mktemp("manual")
    tiny.write({"embed.weight": torch.ones(6, 4)}, folder / "model.safetensors")
    clip, vae, unet = tiny.clip(), tiny.vae(), tiny.unet()
    state = {key.replace("text_model.", "text_encoder."): value for key, value in clip.state_dict().items()}
    saved_as(clip, folder / "renamed-clip", state)
    state = {key: value for key, value in vae.state_dict().items() if not key.startswith(("encoder.", "quant_conv."))}
    saved_as(vae, folder / "decoder-only", state)
    clip.save_pretrained(folder / "clip")
    tiny.stable_diffusion().save_pretrained(folder / "my-pipeline")
    unet.add_adapter(tiny.lora(target_modules=["mid_block.attentions.0.transformer_blocks.0.attn1.to_q"]))
    state = {f"unet.{key}": value for key, value in peft.get_peft_model_state_dict(unet).items() if "lora_B" in key}
    tiny.write(state, folder / "upload.safetensors")
    return folder


@pytest.mark.parametrize(
    "page", ["README.md", *(f"docs/{name}.md" for name in ("loading", "checkpoints", "adapters", "api", "training"))]
)
def test_its_examples_run(page, files, guarded, monkeypatch):
    monkeypatch.chdir(files)
    names = {"loadguard": loadguard, "Model": tiny.Net, "model": tiny.Net(), "AutoencoderKL": diffusers.AutoencoderKL}
    names["path"] = "clip"
    examples = EXAMPLE.findall((ROOT / page).read_text())
    assert examples
    for code, error in examples:
        if error:
            pattern = ".*".join(map(re.escape, re.split(r" ?\.\.\.|\n", error)))
            with pytest.raises(loadguard.LoadError, match=f"(?s){pattern}"):
                exec(code, names)
        else:
            exec(code, names)
        loadguard.install(strict=True)
