from importlib.metadata import version

import pytest

import loadguard
from loadguard.catalogue import within
from loadguard.reproductions.onnx_argmax import argmax_input_types

torch = pytest.importorskip("torch")
onnxruntime = pytest.importorskip("onnxruntime")
open_clip = pytest.importorskip("open_clip")

from loadguard.export import check_onnx  # noqa: E402


def test_stock_export_runs_only_on_a_new_runtime(export, build_open_clip, open_clip_inputs):
    model, inputs = build_open_clip(), open_clip_inputs(2)
    report = check_onnx(model, export(model, inputs), inputs)
    if within(onnxruntime.__version__, ">=1.20"):
        assert report.ok, report
    else:
        assert [finding.kind for finding in report.findings] == ["unsupported"]
        assert "int64 ArgMax" in str(report)


@pytest.mark.parametrize("route", ["trace", "dynamo", "exported program"])
def test_model_built_before_install_exports_an_int32_argmax(route, export, build_open_clip, open_clip_inputs):
    model, inputs = build_open_clip(), open_clip_inputs(2)
    loadguard.install(strict=True)
    source = torch.export.export(model, tuple(inputs.values())) if route == "exported program" else model
    path = export(source, inputs, dynamo=route != "trace")
    assert argmax_input_types(path) == ["INT32"]
    report = check_onnx(model, path, inputs, atol=1e-5, rtol=0)
    assert report.ok, report


def test_uninstall_brings_the_stock_graph_back(export, build_open_clip, open_clip_inputs):
    loadguard.install(strict=True)
    model = build_open_clip()
    loadguard.uninstall()
    assert argmax_input_types(export(model, open_clip_inputs(1))) == ["INT64"]


def test_nothing_is_cast_outside_an_export():
    def winner(ids):
        pooled = open_clip.transformer.text_global_pool(torch.arange(2.0).view(1, 2, 1), ids)
        return pooled[0] if isinstance(pooled, tuple) else pooled

    loadguard.install(strict=True)
    ids = torch.tensor([[1, 2**32]])  # as int32, the second would be 0 and lose
    compiled = torch.compile(winner, backend="eager", fullgraph=True)
    assert [run(ids).item() for run in (winner, torch.jit.trace(winner, ids), compiled)] == [1, 1, 1]


def test_model_can_still_be_scripted(build_open_clip, open_clip_inputs):
    if within(version("open_clip_torch"), ">=4"):
        pytest.skip("open_clip 4 has dropped TorchScript")
    loadguard.install(strict=True)
    model, inputs = build_open_clip(), open_clip_inputs(2)
    torch.testing.assert_close(torch.jit.script(model)(**inputs), model(**inputs))
