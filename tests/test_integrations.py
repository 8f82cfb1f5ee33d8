"""Real models of other libraries through the meta recipes. Each test is skipped where its library is absent."""

import io
import subprocess
import sys
from pathlib import Path

import pytest

torch = pytest.importorskip("torch")

from loadguard.reproductions import tiny  # noqa: E402
from loadguard.reproductions.tiny import require_same  # noqa: E402

pytestmark = pytest.mark.usefixtures("guarded")


def through_meta(build, state, to_empty):
    with torch.device("meta"):
        model = build()
    (model.to_empty(device="cpu") if to_empty else model).load_state_dict(state, assign=not to_empty)
    return model.eval()


@torch.no_grad()
def test_open_clip_vit_b_32_through_both_recipes():
    open_clip = pytest.importorskip("open_clip")
    eager = open_clip.create_model("ViT-B-32").eval()
    inputs = torch.randn(1, 3, 224, 224), open_clip.tokenize(["a cat"])
    for to_empty in (False, True):
        model = through_meta(
            lambda: open_clip.CLIP(**open_clip.get_model_config("ViT-B-32")), eager.state_dict(), to_empty
        )
        require_same(model, eager)
        assert all(map(torch.equal, model(*inputs), eager(*inputs)))


@pytest.mark.parametrize("to_empty", [False, True])
def test_timm_with_an_explicit_meta_device_uses_its_own_hook(to_empty):
    timm = pytest.importorskip("timm")
    options = {"depths": (1, 1), "num_heads": (1, 1), "embed_dim": 8}
    eager = timm.create_model("swin_tiny_patch4_window7_224", **options)
    model = timm.create_model("swin_tiny_patch4_window7_224", device="meta", **options)
    (model.to_empty(device="cpu") if to_empty else model).load_state_dict(eager.state_dict(), assign=not to_empty)
    require_same(model, eager)


def quantized(model):
    quanto = pytest.importorskip("optimum.quanto")
    quanto.quantize(model, weights=quanto.qint8)
    quanto.freeze(model)
    file = io.BytesIO()
    torch.save(model.state_dict(), file)
    return lambda: torch.load(io.BytesIO(file.getvalue()), weights_only=False)  # our own bytes


def by_the_reported_recipe(eager, state):
    from optimum import quanto

    with torch.device("meta"):
        model = type(eager)(eager.config)
    quanto.quantize(model, weights=quanto.qint8)
    model.to_empty(device="cpu").load_state_dict(state, strict=True, assign=True)
    return model.eval()


def by_requantize(eager, state, device):
    from optimum import quanto

    with torch.device(device):
        model = type(eager)(eager.config)
    options = [quanto.quantization_map(eager)] if hasattr(quanto, "quantization_map") else []
    if device == "meta" and not options:
        pytest.skip("this requantize ends by moving the model back to where it was")
    quanto.requantize(model, state, *options)
    return model.eval()


@torch.no_grad()
@pytest.mark.parametrize("recipe", ["reported", "meta", "cpu"])
def test_quantized_clip(recipe):
    pytest.importorskip("transformers")
    eager = tiny.clip()
    state = quantized(eager)()
    model = by_the_reported_recipe(eager, state) if recipe == "reported" else by_requantize(eager, state, recipe)
    inputs = {"input_ids": torch.tensor([[0, 5, 1]]), "pixel_values": torch.ones(1, 3, 8, 8)}
    assert torch.allclose(model(**inputs).logits_per_image, eager(**inputs).logits_per_image, atol=1e-6)


@torch.no_grad()
def test_quantizing_inside_from_pretrained_is_as_stock(tmp_path, stock):
    pytest.importorskip("optimum.quanto")
    transformers = pytest.importorskip("transformers")
    if not transformers.utils.__dict__.get("is_optimum_quanto_available"):
        pytest.skip("this transformers knows only the package that came before optimum-quanto")
    config = transformers.LlamaConfig(vocab_size=32, tie_word_embeddings=True, **tiny.SMALL)
    tiny.trained(transformers.LlamaForCausalLM(config)).save_pretrained(tmp_path)

    def logits():
        options = {"quantization_config": transformers.QuantoConfig(), "device_map": "cpu"}
        return transformers.LlamaForCausalLM.from_pretrained(tmp_path, **options)(torch.tensor([[1, 2]])).logits

    with stock():
        expected = logits()
    assert torch.equal(logits(), expected)


@torch.no_grad()
@pytest.mark.hub
def test_real_siglip_through_the_quanto_recipe():
    pytest.importorskip("optimum.quanto")
    eager = pytest.importorskip("transformers").SiglipModel.from_pretrained("google/siglip-base-patch16-224")
    model = by_the_reported_recipe(eager, quantized(eager)())
    inputs = {"input_ids": torch.tensor([[5, 9, 1]]), "pixel_values": torch.randn(1, 3, 224, 224)}
    got, expected = model(**inputs), eager(**inputs)
    assert torch.equal(got.image_embeds, expected.image_embeds)
    assert torch.equal(got.text_embeds, expected.text_embeds)


def test_the_example_shows_the_fault_and_the_repair(tmp_path):
    pytest.importorskip("transformers")
    example = Path(__file__).parents[1] / "examples" / "clip.py"
    done = subprocess.run([sys.executable, example], capture_output=True, text=True, check=True, cwd=tmp_path)
    before, after = done.stdout.split("With loadguard")
    assert "IndexError" in before
    assert "identical" in after
