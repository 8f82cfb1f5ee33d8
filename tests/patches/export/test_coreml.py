"""Conversions are real. Apple's loader exists on macOS only, so every load here goes to a stand-in."""

import shutil
from pathlib import Path

import pytest

import loadguard
from loadguard.catalogue import within
from loadguard.reproductions.coreml_trial_load import stand_in_loader

torch = pytest.importorskip("torch")
np = pytest.importorskip("numpy")
ct = pytest.importorskip("coremltools")

pytestmark = pytest.mark.usefixtures("guarded")

KILL = "os.kill(os.getpid(), signal.SIGKILL)"


def flexible():
    return (1, ct.RangeDim(2, 77))


def convert_relu(shape, **options):
    traced = torch.jit.trace(torch.nn.ReLU().eval(), torch.ones(1, 7))
    return ct.convert(traced, inputs=[ct.TensorType("x", shape)], **options)


@pytest.fixture
def convert_clip(clip_config):
    from transformers import CLIPTextModel

    clip_config.text_config.return_dict = False
    traced = torch.jit.trace(CLIPTextModel(clip_config.text_config).eval(), torch.randint(99, (1, 7)))
    return lambda shape: ct.convert(traced, inputs=[ct.TensorType("ids", shape, np.int32)], convert_to="mlprogram")


@pytest.fixture
def loads(tmp_path):
    """Runs a conversion with a stand-in loader that does `in_child` there, and lists the loads that it saw."""
    log = tmp_path / "loads"
    log.touch()

    def run(convert, in_child="None"):
        record = f"print('child' if in_child else 'parent', compute_units, file=open({str(log)!r}, 'a'), flush=True)"
        with stand_in_loader(tmp_path, f"{record}; in_child and {in_child}"):
            return convert()

    run.seen = lambda: log.read_text().splitlines()
    return run


def test_scalar_patch_is_on_only_where_numpy_needs_it(convert_clip, stock):
    needed = within(np.__version__, ">=2.4")
    assert loadguard.status()["coreml-scalar-cast"] == ("active" if needed else "not needed")
    with stock():
        if needed:
            with pytest.raises(TypeError, match="only 0-dimensional arrays"):
                convert_clip((1, 7))
        else:
            assert len(convert_clip((1, 7)).get_spec().description.output) == 2


def test_clip_converts_with_the_shapes_that_were_asked_for(convert_clip):
    fixed = convert_clip((1, 7)).get_spec().description
    assert [list(output.type.multiArrayType.shape) for output in fixed.output] == [[1, 7, 32], [1, 32]]
    length = convert_clip(flexible()).get_spec().description.input[0].type.multiArrayType.shapeRange.sizeRanges[1]
    assert (length.lowerBound, length.upperBound) == (2, 77)


def test_killed_load_keeps_the_converted_clip(convert_clip, loads):
    with pytest.raises(loadguard.LoadError, match=r"signal 9 \(SIGKILL\).*fixed input shape.*neuralnetwork") as caught:
        loads(lambda: convert_clip(flexible()), KILL)
    assert loads.seen() == ["child ALL"]
    kept = Path(caught.value.findings[0].name)
    package = ct.models.MLModel(str(kept), skip_model_load=True)
    assert package.user_defined_metadata["com.github.apple.coremltools.source"].startswith("torch")
    assert Path(package.weights_dir, "weight.bin").stat().st_size > 99 * 32 * 2
    shutil.rmtree(kept.parent)


def test_crashed_load_leaves_the_package_where_the_user_put_it(loads, tmp_path):
    package_dir, shapes = tmp_path / "mine.mlpackage", ct.EnumeratedShapes([(1, 7), (1, 77)])
    with pytest.raises(loadguard.LoadError, match=r"mine\.mlpackage: .* status 1 \(MemoryError\)"):
        loads(lambda: convert_relu(shapes, package_dir=str(package_dir)), "bytearray(2**62)")
    assert ct.models.MLModel(str(package_dir), skip_model_load=True).get_spec().HasField("mlProgram")


def test_load_that_the_child_survives_is_repeated_for_real(loads):
    # A torch.export program brings its flexible shape along, with no `inputs` to show it.
    shapes = ({1: torch.export.Dim("length", min=2, max=77)},)
    program = torch.export.export(torch.nn.ReLU(), (torch.ones(1, 7),), dynamic_shapes=shapes).run_decompositions({})
    model = loads(lambda: ct.convert(program, compute_units=ct.ComputeUnit.CPU_ONLY))
    assert loads.seen() == ["child CPU_ONLY", "parent CPU_ONLY"]
    assert type(model.__proxy__).__name__ == "Loader"


@pytest.mark.parametrize(
    ("is_flexible", "options", "seen"),
    [
        (False, {"convert_to": "mlprogram"}, ["parent ALL"]),
        (True, {"convert_to": "neuralnetwork"}, ["parent ALL"]),
        (True, {"minimum_deployment_target": ct.target.iOS14}, ["parent ALL"]),
        (True, {"skip_model_load": True}, []),
        (True, {"convert_to": "milinternal"}, []),
    ],
)
def test_other_conversions_load_as_stock_does(is_flexible, options, seen, loads):
    loads(lambda: convert_relu(flexible() if is_flexible else (1, 7), **options), KILL)
    assert loads.seen() == seen


def test_no_child_starts_without_a_native_loader(monkeypatch):
    monkeypatch.setattr(ct.models.model, "_MLModelProxy", None)
    monkeypatch.setattr("sys.executable", "no-such-python")
    assert convert_relu(flexible()).__proxy__ is None
