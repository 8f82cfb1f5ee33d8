import pytest


@pytest.fixture
def export(tmp_path):
    """`export(model, {file's input name: example}, ...)` writes an ONNX file, by tracing unless `dynamo`."""
    torch = pytest.importorskip("torch")
    pytest.importorskip("onnx")

    def export(model, inputs, *, args=None, dynamo=False, **options):
        if dynamo:
            pytest.importorskip("onnxscript")
        path = tmp_path / "model.onnx"
        args = tuple(inputs.values()) if args is None else args
        torch.onnx.export(model, args, str(path), input_names=list(inputs), dynamo=dynamo, verbose=False, **options)
        return path

    torch.manual_seed(0)
    return export


@pytest.fixture
def build_open_clip():
    open_clip = pytest.importorskip("open_clip")
    vision = {"image_size": 16, "patch_size": 8, "width": 32, "head_width": 16, "layers": 1}
    text = {"context_length": 77, "vocab_size": 99, "width": 32, "heads": 2, "layers": 1}
    return lambda: open_clip.CLIP(16, vision, text).eval()


@pytest.fixture
def open_clip_inputs():
    torch = pytest.importorskip("torch")
    return lambda batch: {"image": torch.randn(batch, 3, 16, 16), "text": torch.randint(99, (batch, 77))}


@pytest.fixture
def clip_config():
    transformers = pytest.importorskip("transformers")
    tower = {"hidden_size": 32, "intermediate_size": 37, "num_hidden_layers": 1, "num_attention_heads": 4}
    text = {**tower, "vocab_size": 99, "bos_token_id": 0, "eos_token_id": 2}
    return transformers.CLIPConfig(
        text_config=text, vision_config={**tower, "image_size": 16, "patch_size": 8}, projection_dim=16
    )
