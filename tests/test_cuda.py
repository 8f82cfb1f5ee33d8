"""Restoration onto a GPU. Skipped where there is none."""

import pytest

import loadguard

torch = pytest.importorskip("torch")

from loadguard.reproductions import tiny  # noqa: E402
from loadguard.reproductions.tiny import Net, require_same, trained  # noqa: E402

pytestmark = [
    pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU"),
    pytest.mark.usefixtures("guarded"),
]


@pytest.fixture(autouse=True)
def _any_kernel(guarded):
    torch.use_deterministic_algorithms(True, warn_only=True)


def on_meta():
    with torch.device("meta"):
        return Net()


def devices(model):
    return {tensor.device.type for tensor in tiny.tensors_of(model).values()}


@pytest.mark.parametrize("recipe", ["to_empty", "assign", "copy"])
def test_everything_lands_on_the_gpu(recipe):
    eager, model = trained(Net()), on_meta()
    state = {key: value.cuda() for key, value in eager.state_dict().items()}
    random_state = torch.cuda.get_rng_state()
    if recipe == "to_empty":
        model.to_empty(device="cuda")
    model.load_state_dict(state, assign=recipe == "assign")
    require_same(model, eager)
    assert devices(model) == {"cuda"}
    assert torch.equal(torch.cuda.get_rng_state(), random_state)
    ids = torch.tensor([1, 2])
    assert torch.allclose(model(ids.cuda()).cpu(), eager(ids), atol=1e-5)


@pytest.mark.parametrize(
    "move", [lambda m: m.to_empty(device="cuda"), lambda m: m.to_empty(device="cpu").cuda().double()]
)
def test_unfilled_gpu_memory_raises_until_it_is_filled(move):
    model, ids = move(on_meta()), torch.tensor([1], device="cuda")
    with pytest.raises(loadguard.LoadError, match=r"embed\.weight"):
        model(ids)
    model.embed.weight.data.normal_()
    assert model(ids).isfinite().all()


def test_moving_to_meta_frees_the_gpu_and_keeps_the_buffers():
    before = torch.cuda.memory_allocated()
    model = Net().cuda().to("meta")
    assert torch.cuda.memory_allocated() == before
    assert torch.equal(model.to_empty(device="cuda").steps.cpu(), Net().steps)


def test_from_pretrained_with_a_device_map(tmp_path):
    pytest.importorskip("transformers")
    from tests.patches.test_pretrained import Computing

    eager = trained(Computing(Computing.config_class()))
    tiny.write(eager.state_dict(), tmp_path / "model.safetensors")
    eager.config.save_pretrained(tmp_path)
    model = Computing.from_pretrained(tmp_path, device_map="cuda")
    require_same(model, eager)
    assert {buffer.device.type for buffer in model.buffers()} == {"cuda"}


@pytest.mark.parametrize("place", ["cpu", "disk"])
def test_clip_split_between_the_gpu_and_offload(tmp_path, place):
    pytest.importorskip("transformers")
    eager = tiny.clip()
    eager.save_pretrained(tmp_path)
    device_map = dict.fromkeys(eager._modules, 0) | {"logit_scale": place, "vision_model": place}
    model = type(eager).from_pretrained(tmp_path, device_map=device_map, offload_folder=tmp_path / "offload")
    inputs = {"input_ids": torch.tensor([[0, 5, 1]]), "pixel_values": torch.ones(1, 3, 8, 8)}
    assert torch.allclose(model(**inputs).logits_per_image.cpu(), eager(**inputs).logits_per_image, atol=1e-3)
    assert loadguard.audit(model, deep=True).ok


@pytest.mark.parametrize("offload", ["enable_model_cpu_offload", "enable_sequential_cpu_offload"])
def test_a_pipeline_runs_offloaded(tmp_path, offload):
    pytest.importorskip("diffusers")
    from tests.patches.test_diffusers import image, looks_alike

    eager = tiny.stable_diffusion()
    eager.save_pretrained(tmp_path)
    pipeline = type(eager).from_pretrained(tmp_path)
    getattr(pipeline, offload)()
    assert looks_alike(image(pipeline), image(eager.to("cuda")))
    assert loadguard.audit(pipeline).ok
