"""check_onnx on small modules, each exported with one fault or with none."""

import collections
import dataclasses

import pytest

from loadguard import LoadError

torch = pytest.importorskip("torch")
pytest.importorskip("onnxruntime")

from loadguard.export import check_onnx  # noqa: E402

ROWS = {"x": {0: "rows"}}
TOKENS = {name: {0: "batch", 1: "length"} for name in ("x", "mask")}


def module(forward):
    return type("Module", (torch.nn.Module,), {"forward": forward})().eval()


def kinds(report):
    return [finding.kind for finding in report.findings]


@pytest.fixture
def x():
    return {"x": torch.rand(2, 4, generator=torch.Generator().manual_seed(0)) + 1}


@pytest.fixture
def tokens():
    return {"x": torch.arange(24.0).view(2, 4, 3), "mask": torch.ones(2, 4, dtype=torch.long)}


def test_right_export_is_compared_at_other_sizes(export, x):
    model = torch.nn.Linear(4, 3)
    report = check_onnx(model, export(model, x, dynamic_axes=ROWS), {"x": x["x"].numpy()}, dynamic_axes=ROWS)
    assert report.ok, report
    assert list(report.errors) == ["the example", "other values", "rows=1", "rows=3", "rows=5"]


def test_other_weights_are_a_mismatch(export, x):
    report = check_onnx(torch.nn.Linear(4, 3), export(torch.nn.Linear(4, 3), x), x)
    assert kinds(report) == ["mismatch"]
    assert "exported from these weights" in str(report)


Pair = collections.namedtuple("Pair", ["sine", "cosine"])


@pytest.mark.parametrize(
    ("pack", "names"),
    [
        (lambda *values: Pair(*values)._asdict(), None),
        (Pair, None),
        (dataclasses.make_dataclass("Pair", Pair._fields), None),
        (lambda *values: values, Pair._fields),
    ],
    ids=["dict", "namedtuple", "dataclass", "caller"],
)
def test_outputs_are_compared_by_name(pack, names, export, x):
    model, exported = module(lambda _, x: pack(x.sin(), x.cos())), module(lambda _, x: (x.cos(), x.sin()))
    assert check_onnx(model, export(exported, x, output_names=["cosine", "sine"]), x, output_names=names).ok
    report = check_onnx(model, export(exported, x, output_names=["sine", "cosine"]), x, output_names=names)
    assert kinds(report) == ["swapped", "swapped"]


def test_report_says_when_names_could_not_be_checked(export, x):
    model = module(lambda _, x: (x.sin(), None, [x.cos()]))
    report = check_onnx(model, export(model, x, output_names=["a", "b"]), x)
    assert report.ok
    assert "a swap of names could go unseen: compared a with output.0; b with output.2.0" in str(report)


def test_swap_that_the_example_hides_is_found_at_another_size(export):
    def forward(_, x):
        scores = x.sin() @ x.T
        return {"per_image": scores, "per_text": scores.T}

    inputs = {"x": torch.randn(1, 4)}
    path = export(module(forward), inputs, output_names=["per_text", "per_image"], dynamic_axes=ROWS)
    assert kinds(check_onnx(module(forward), path, inputs)) == ["swapped", "swapped"]


def test_file_may_hold_some_of_the_outputs_and_no_others(export, x):
    one, two = module(lambda _, x: x.cos()), module(lambda _, x: (x.sin(), x.cos()))
    assert check_onnx(two, export(one, x), x).ok
    assert kinds(check_onnx(one, export(two, x), x)) == ["unmatched output"]


@pytest.mark.parametrize(
    "forward",
    [
        lambda _, x: x / len(x),
        lambda _, x: x + x[-1] if len(x) > 2 else x + 0,
        lambda _, x: x * x[0, 0].item(),
        lambda _, x: x[: len(x)] + 1,
    ],
    ids=["size", "branch", "value", "shape"],
)
def test_what_the_trace_kept_of_its_example_is_found(forward, export, x):
    report = check_onnx(module(forward), export(module(forward), x, dynamic_axes=ROWS), x)
    assert kinds(report) == ["mismatch"]
    assert "but agrees with the example" in str(report)


def test_fault_that_needs_two_axes_to_grow(export):
    model, inputs = module(lambda _, x: x * 2 if min(x.shape) > 1 else x * 3), {"x": torch.ones(1, 1)}
    report = check_onnx(model, export(model, inputs, dynamic_axes={"x": {0: "a", 1: "b"}}), inputs)
    assert "with a=5, b=5, but agrees" in str(report)


def test_sides_of_a_square_grow_together(export):
    model, inputs = module(lambda _, x: (x @ x) / len(x)), {"x": torch.ones(3, 3)}
    report = check_onnx(model, export(model, inputs, dynamic_axes={"x": {0: "height", 1: "width"}}), inputs)
    assert "with height=6, width=6, but agrees" in str(report)


def test_chosen_sizes_replace_the_usual_ones(export, x):
    model = module(lambda _, x: x * 2 if len(x) > 40 else x * 3)
    path = export(model, x, dynamic_axes=ROWS)
    assert check_onnx(model, path, x).ok
    assert "with rows=41" in str(check_onnx(model, path, x, sizes={"rows": [41]}))


def test_axis_that_is_not_dynamic(export, x):
    model = module(lambda _, x: x.reshape(len(x), 2, 2))
    assert kinds(check_onnx(model, export(model, x, dynamic_axes=ROWS), x)) == ["fixed axis"]
    report = check_onnx(model, export(model, x), x, dynamic_axes={"x": [0, 1]})
    assert [finding.remedy.partition(".")[0] for finding in report.findings] == [
        "torch accepts size 3",
        "torch rejects other sizes too, so keep this axis fixed",
    ]


def test_run_that_fails_in_onnxruntime_alone(export, x):
    model = module(lambda _, x: x + torch.ones(len(x), 4).cumsum(0))
    assert "rows=3; rows=5: torch accepts this and onnxruntime fails" in str(
        check_onnx(model, export(model, x, dynamic_axes=ROWS), x)
    )
    assert kinds(check_onnx(model, export(model, x), {"x": x["x"].double()})) == ["run failed"]


def test_axes_with_their_own_names_are_tried_together_and_apart(export, x):
    inputs, axes = {**x, "y": x["x"] + 1}, {"x": {0: "a"}, "y": {0: "b"}}
    tied = module(lambda _, x, y: x + y)
    report = check_onnx(tied, export(tied, inputs, dynamic_axes=axes), inputs)
    assert report.ok
    assert "a=5, b=5" in report.errors
    apart = module(lambda _, x, y: x @ y.T * (2 if len(x) == len(y) else 3))
    assert "with a=2, b=3" in str(check_onnx(apart, export(apart, inputs, dynamic_axes=axes), inputs))


def test_positions_keep_counting(export):
    model = module(lambda _, positions: positions * (1 if bool((positions.diff() == 1).all()) else 2))
    inputs = {"positions": torch.arange(4)[None]}
    report = check_onnx(model, export(model, inputs, dynamic_axes={"positions": {0: "batch", 1: "length"}}), inputs)
    assert report.ok, report
    assert "batch=5, length=8" in report.errors


@pytest.mark.parametrize("axes", [TOKENS, {}], ids=["dynamic", "fixed"])
def test_mask_that_the_trace_skipped(axes, export, tokens):
    model = module(lambda _, x, mask: x.sum(1) if mask.all() else (x * mask[..., None]).sum(1))
    report = check_onnx(model, export(model, tokens, dynamic_axes=axes), tokens)
    assert kinds(report) == ["mismatch"]
    assert "with padded masks" in report.findings[0].cause.partition("but agrees")[0]
    assert "the file has no input for mask" in report.notes


@pytest.mark.parametrize("padding", [[0, 0, 0, 0], [0, 0, 1, 1], [1, 1, 0, 0]])
def test_torchs_own_padding_mask_is_no_false_alarm(padding, export):
    encoder = torch.nn.TransformerEncoder(torch.nn.TransformerEncoderLayer(4, 2, 8, batch_first=True), 1).eval()
    inputs = {"src": torch.randn(2, 4, 4), "src_key_padding_mask": torch.tensor([[0, 0, 0, 0], padding]).bool()}
    model = module(lambda self, src, src_key_padding_mask: self.encoder(src, None, src_key_padding_mask))
    model.encoder = encoder
    report = check_onnx(model, export(model, inputs, dynamic_axes={name: [0] for name in inputs}), inputs)
    assert report.ok, report
    assert "padded masks" in report.errors
    assert "NaN" not in str(report)
    assert torch.backends.mha.get_fastpath_enabled()


@pytest.mark.parametrize(
    ("in_file", "in_model", "said"),
    [(-1, 1, "onnxruntime with"), (1, -1, "torch with"), (-1, -1, "onnxruntime and in torch with")],
)
def test_nan_fails_on_either_side(in_file, in_model, said, export, x):
    path = export(module(lambda _, x: (x * in_file).sqrt()), x)
    report = check_onnx(module(lambda _, x: (x * in_model).sqrt()), path, x)
    assert kinds(report) == ["nan"]
    assert f"holds NaN in {said}" in str(report)


def test_nan_that_a_probe_causes_on_both_sides_is_a_note(export, x):
    model = module(lambda _, x: x.var(0))
    report = check_onnx(model, export(model, x, dynamic_axes=ROWS), x)
    assert report.ok, report
    assert "NaN in torch too, with rows=1" in str(report)


@pytest.mark.parametrize("fill", [-1e30, -torch.inf])
def test_masked_scores_hide_no_error(fill, export, x):
    def scores(shift):
        return module(lambda _, x: (x + shift).masked_fill(torch.arange(4) > 1, fill))

    path = export(scores(0), x)
    assert check_onnx(scores(0), path, x).ok
    assert kinds(check_onnx(scores(0.01), path, x)) == ["mismatch"]
    assert check_onnx(scores(0.01), path, x, atol=0.02).ok


def test_integers_must_be_equal(export):
    inputs = {"x": torch.tensor([10**9])}
    assert kinds(check_onnx(module(lambda _, x: x + 2), export(module(lambda _, x: x + 1), inputs), inputs)) == [
        "mismatch"
    ]


def test_half_precision_is_no_false_alarm(export):
    model = torch.nn.Sequential(torch.nn.Linear(64, 64), torch.nn.GELU(), torch.nn.LayerNorm(64)).half()
    inputs = {"x": torch.randn(8, 64).half()}
    report = check_onnx(model, export(model, inputs), inputs)
    assert report.ok, report


def test_input_map_overrides_the_order(export, x):
    inputs, model = {**x, "y": x["x"] * 3}, module(lambda _, a, b: a - b)
    path = export(module(lambda _, x, y: y - x), inputs)
    assert "the model was given x as a; y as b" in str(report := check_onnx(model, path, inputs))
    assert kinds(report) == ["mismatch"]
    assert check_onnx(model, path, inputs, input_map={"x": "b"}).ok


@pytest.mark.parametrize(
    "wrap",
    [
        lambda model: model.forward,
        lambda model: lambda *args: model(*args),
        lambda model: lambda **kwargs: model(kwargs["x"]),
        torch.jit.script,
        lambda model: torch.export.export(model, (torch.ones(2, 4),)).module(),
    ],
    ids=["method", "args", "kwargs", "script", "exported program"],
)
def test_any_callable_can_be_the_model(wrap, export, x):
    model = torch.nn.Linear(4, 3)
    assert check_onnx(wrap(model), export(model, x), x).ok


def test_model_and_inputs_are_left_as_they_were(export, x):
    model = torch.nn.Sequential(torch.nn.LeakyReLU(0.5, inplace=True), torch.nn.BatchNorm1d(4), torch.nn.Dropout())
    path = export(model, x, dynamic_axes=ROWS)
    model[0].eval()
    inputs, rng = {"x": -x["x"]}, torch.get_rng_state()
    assert check_onnx(model, path, inputs).ok
    with pytest.raises(ValueError, match=r"rejects the example inputs \(RuntimeError: running_mean"):
        check_onnx(model, path, {"x": torch.ones(2, 5)})
    assert [each.training for each in model.modules()] == [True, False, True, True]
    assert model[1].num_batches_tracked == 0
    assert torch.equal(inputs["x"], -x["x"])
    assert torch.equal(torch.get_rng_state(), rng)


def test_missing_file(tmp_path, x):
    with pytest.raises(FileNotFoundError, match=r"No ONNX file.*absent\.onnx"):
        check_onnx(torch.nn.ReLU(), tmp_path / "absent.onnx", x)


@pytest.mark.parametrize("damage", [lambda data: b"", lambda data: data[:-40], lambda data: b"version https://git-lfs"])
def test_corrupt_file(damage, export, x):
    path = export(torch.nn.Linear(4, 3), x)
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(LoadError, match=r"model\.onnx: onnxruntime .* cannot read this file"):
        check_onnx(torch.nn.Linear(4, 3), path, x)


def test_missing_external_data(export, x):
    import onnx

    model = torch.nn.Linear(4, 3)
    path = export(model, x)
    onnx.save(onnx.load(path), path, save_as_external_data=True, location="weights.bin", size_threshold=0)
    assert check_onnx(model, path, x).ok
    path.with_name("weights.bin").unlink()
    with pytest.raises(LoadError, match=r"weights\.bin"):
        check_onnx(model, path, x)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"inputs": {}}, r"no example for \['x'\]"),
        ({"inputs": {"x": torch.ones(2, 4), "typo": 1}}, r"inputs names \['typo'\]"),
        ({"inputs": (torch.ones(2, 4),)}, "must map the file's input names"),
        ({"input_map": {"typo": "input"}}, r"input_map names \['typo'\]"),
        ({"input_map": {"x": "typo"}}, "It takes input"),
        ({"output_names": ["a", "b"]}, "2 names for the model's 1 outputs"),
        ({"output_names": "a"}, "list of different names"),
        ({"dynamic_axes": {"typo": [0]}}, r"dynamic_axes names \['typo'\]"),
        ({"dynamic_axes": {"x": [2]}}, "axis 2 of x"),
        ({"sizes": {"typo": [3]}}, r"dynamic axes are \['rows'\]"),
        ({"sizes": {"rows": [0]}}, "at least 1"),
        ({"model": torch.nn.Linear(4, 3, device="meta")}, "weight is on meta"),
        ({"model": lambda x: None}, "no tensor"),
    ],
)
def test_bad_arguments_are_named(arguments, message, export, x):
    model = torch.nn.Linear(4, 3)
    with pytest.raises((ValueError, TypeError), match=message):
        check_onnx(**{"model": model, "path": export(model, x, dynamic_axes=ROWS), "inputs": x, **arguments})
