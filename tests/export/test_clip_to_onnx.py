"""Real CLIP models through the real exporters: the right exports pass, and each wrong one is caught with its cause."""

from importlib.metadata import version

import pytest

from loadguard.catalogue import within

torch = pytest.importorskip("torch")
pytest.importorskip("onnxruntime")

from loadguard.export import check_onnx  # noqa: E402

pytestmark = pytest.mark.usefixtures("guarded")

OUTPUTS = ["image_features", "text_features", "logit_scale"]
BATCH = {"image": {0: "batch"}, "text": {0: "batch"}}
TEXT_AXES = {name: {0: "batch", 1: "length"} for name in ("input_ids", "attention_mask")}


def found(report):
    return [(finding.kind, finding.name) for finding in report.findings]


def text_inputs(*shape):
    return {"input_ids": torch.randint(3, 99, shape), "attention_mask": torch.ones(shape, dtype=torch.long)}


def load_on_meta(build, state, recipe):
    with torch.device("meta"):
        model = build()
    if recipe == "to_empty":
        model.to_empty(device="cpu")
    model.load_state_dict(state, assign=recipe == "assign")
    return model


def assert_matches_at_several_batch_sizes(saved, path, inputs, axes):
    report = check_onnx(saved, path, inputs, dynamic_axes=axes, atol=1e-5, rtol=0)
    assert report.ok, report
    assert {"batch=1", "batch=3", "batch=5"} <= report.errors.keys()


@pytest.mark.parametrize(("recipe", "dynamo"), [("to_empty", False), ("assign", False), ("to_empty", True)])
def test_open_clip_from_the_meta_recipe(recipe, dynamo, export, build_open_clip, open_clip_inputs):
    saved, inputs = build_open_clip(), open_clip_inputs(2)
    loaded = load_on_meta(build_open_clip, saved.state_dict(), recipe)
    path = export(loaded, inputs, dynamo=dynamo, output_names=OUTPUTS, dynamic_axes=BATCH)
    assert_matches_at_several_batch_sizes(saved, path, inputs, BATCH)


@pytest.mark.parametrize(("recipe", "dynamo"), [("to_empty", False), ("assign", False), ("assign", True)])
def test_transformers_clip_from_the_meta_recipe(recipe, dynamo, export, clip_config):
    from transformers import CLIPModel

    saved = CLIPModel(clip_config).eval()
    loaded = load_on_meta(lambda: CLIPModel(clip_config).eval(), saved.state_dict(), recipe)
    ids, mask = text_inputs(2, 7).values()
    inputs = {"input_ids": ids, "pixel_values": torch.randn(2, 3, 16, 16), "attention_mask": mask}
    axes = {name: TEXT_AXES.get(name, {0: "batch"}) for name in inputs}
    names = ["logits_per_image", "logits_per_text", "text_embeds", "image_embeds"]
    path = export(loaded, inputs, dynamo=dynamo, output_names=names, dynamic_axes=axes)
    assert_matches_at_several_batch_sizes(saved, path, inputs, axes)


def test_swapped_open_clip_outputs(export, build_open_clip, open_clip_inputs):
    model, inputs = build_open_clip(), open_clip_inputs(2)
    path = export(model, inputs, output_names=["text_features", "image_features", "logit_scale"], dynamic_axes=BATCH)
    report = check_onnx(model, path, inputs)
    assert found(report) == [("swapped", "text_features"), ("swapped", "image_features")]
    assert "text_features: swapped: holds the model's image_features" in str(report)
    assert model.output_dict is False


def test_input_ids_reach_open_clip_as_text(export, build_open_clip, open_clip_inputs):
    model, inputs = build_open_clip(), {"input_ids": open_clip_inputs(2)["text"]}
    report = check_onnx(model, export(model, inputs, args=(None, inputs["input_ids"])), inputs)
    assert report.ok, report
    assert "the model was given input_ids as text" in report.notes


def test_lengths_that_open_clip_rejects_are_no_fault_of_the_file(export, build_open_clip, open_clip_inputs):
    model, inputs = build_open_clip(), open_clip_inputs(2)
    report = check_onnx(model, export(model, inputs, dynamic_axes={"text": {1: "length"}}), inputs)
    assert report.ok, report
    assert "torch rejects these too: length=38; length=78; length=154" in str(report)


@pytest.mark.parametrize("declared", ["fixed", "dynamic"])
def test_dynamo_fixes_the_length_of_open_clip(declared, export, build_open_clip, open_clip_inputs):
    model, inputs = build_open_clip(), open_clip_inputs(2)
    auto = torch.export.Dim.AUTO
    fixed = (None, {1: torch.export.Dim("length", min=2, max=77)})
    path = export(
        model, inputs, dynamo=True, dynamic_shapes=fixed if declared == "fixed" else ({0: auto}, {0: auto, 1: auto})
    )
    report = check_onnx(model, path, inputs, dynamic_axes={"text": [1]})
    assert found(report) == [("fixed axis", "text[1]")]
    assert "77. torch rejects other sizes too" in str(report)


@pytest.mark.parametrize("declared", ["fixed", "dynamic"])
def test_dynamo_fixes_a_batch_of_one_in_old_open_clip(declared, export, build_open_clip, open_clip_inputs):
    model, inputs = build_open_clip(), open_clip_inputs(1)
    batch = {0: torch.export.Dim("batch") if declared == "fixed" else torch.export.Dim.AUTO}
    report = check_onnx(
        model, export(model, inputs, dynamo=True, dynamic_shapes=(batch, batch)), inputs, dynamic_axes=BATCH
    )
    if within(version("open_clip_torch"), "==2.24.*"):
        assert found(report) == [("fixed axis", "image[0]"), ("fixed axis", "text[0]")]
        assert "1. torch accepts size 2" in str(report)
    else:
        assert report.ok, report


@pytest.mark.parametrize("checked_with", [(1, 1), (2, 7)])
def test_old_transformers_traced_with_one_token(checked_with, export, clip_config):
    import transformers

    model = transformers.CLIPTextModel(clip_config.text_config).eval()
    path = export(model, text_inputs(1, 1), output_names=["last_hidden_state", "pooler_output"], dynamic_axes=TEXT_AXES)
    report = check_onnx(model, path, text_inputs(*checked_with))
    if within(transformers.__version__, "==4.41.*"):
        assert found(report) == [("mismatch", "last_hidden_state"), ("mismatch", "pooler_output")]
        assert "but agrees with" in str(report)
        assert "dynamic axes are all larger than 1" in str(report)
        assert max(report.errors.values()) > 0.5
    else:
        assert report.ok, report
