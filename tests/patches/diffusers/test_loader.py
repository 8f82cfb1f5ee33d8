"""diffusers models and a whole Stable Diffusion pipeline."""

import inspect
import json
import shutil
import sys
import tempfile
import types
from pathlib import Path

import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

import loadguard
from loadguard import LoadError
from loadguard.catalogue import within

torch = pytest.importorskip("torch")
diffusers = pytest.importorskip("diffusers")
transformers = pytest.importorskip("transformers")
accelerate = pytest.importorskip("accelerate")
nn = torch.nn

from diffusers.configuration_utils import register_to_config  # noqa: E402
from safetensors.torch import load_file  # noqa: E402

from loadguard.reproductions import tiny  # noqa: E402
from loadguard.reproductions.tiny import components, require_same, trained, write  # noqa: E402
from tests.strategies import KEY_EXAMPLES, is_sortable, names, trees, wrapper_prefixes  # noqa: E402

pytestmark = pytest.mark.usefixtures("guarded")
WEIGHTS = "diffusion_pytorch_model.safetensors"
Pipeline = diffusers.StableDiffusionPipeline


def image(pipeline):
    pipeline.set_progress_bar_config(disable=True)
    return pipeline("a cat", num_inference_steps=2, generator=torch.Generator().manual_seed(0), output_type="np").images


def looks_alike(a, b):
    # Equal weights at another alignment in memory can round differently.
    return abs(a - b).max() < 1e-4


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    torch.manual_seed(0)
    folder, pipeline = tmp_path_factory.mktemp("pipeline"), tiny.stable_diffusion()
    pipeline.save_pretrained(folder)
    return folder, pipeline


def test_a_pipeline_loads_moves_and_gives_the_same_image(saved):
    folder, eager = saved
    pipeline = Pipeline.from_pretrained(folder).to("cpu")
    for name, model in components(eager).items():
        require_same(getattr(pipeline, name), model)
    assert loadguard.audit(pipeline, deep=True).ok
    assert image(eager).std() > 0
    assert looks_alike(image(pipeline), image(eager))


@pytest.mark.parametrize("dtype", [None, torch.bfloat16])
@pytest.mark.parametrize("saved_dtype", [torch.float32, torch.float16])
def test_a_healthy_load_is_the_same_as_stock(tmp_path, stock, saved_dtype, dtype):
    tiny.vae().to(saved_dtype).save_pretrained(tmp_path)
    with stock():
        expected = diffusers.AutoencoderKL.from_pretrained(tmp_path, torch_dtype=dtype)
    model = diffusers.AutoencoderKL.from_pretrained(tmp_path, torch_dtype=dtype)
    require_same(model, expected)
    for ours, theirs in zip(model.parameters(), expected.parameters(), strict=True):
        assert (type(ours), ours.requires_grad, vars(ours)) == (type(theirs), theirs.requires_grad, vars(theirs))


@pytest.mark.parametrize("is_sequential", [False, True])
def test_it_runs_offloaded(saved, is_sequential):
    folder, eager = saved
    pipeline = Pipeline.from_pretrained(folder)
    if is_sequential:  # enable_sequential_cpu_offload does this, but needs an accelerator: see test_cuda.py
        for model in components(pipeline).values():
            accelerate.cpu_offload(model, torch.device("cpu"), offload_buffers=bool(model._parameters))
    else:
        pipeline.enable_model_cpu_offload(device="cpu")
    assert looks_alike(image(pipeline), image(eager))
    assert loadguard.audit(pipeline).ok


@pytest.mark.parametrize("component", ["unet", "text_encoder"])
def test_it_takes_a_lora(saved, component):
    pytest.importorskip("peft")
    folder, eager = saved
    pipeline, merged, lora = Pipeline.from_pretrained(folder), Pipeline.from_pretrained(folder), {}
    for name, layer in getattr(merged, component).named_modules():
        if name.endswith(("to_q", "to_v", "q_proj", "k_proj", "v_proj", "out_proj")):
            down, up = torch.randn(2, layer.in_features) / 2, torch.randn(layer.out_features, 2) / 2
            layer.weight.data = layer.weight.data + up @ down
            name = name if component == "unet" else "text_model." + name.removeprefix("text_model.")
            lora |= {f"{component}.{name}.lora_A.weight": down, f"{component}.{name}.lora_B.weight": up}
    pipeline.load_lora_weights(lora)
    assert not looks_alike(image(merged), image(eager))
    assert looks_alike(image(pipeline), image(merged))


def test_audit_names_the_component(saved):
    pipeline = Pipeline.from_pretrained(saved[0])
    pipeline.vae.decoder.conv_out.to("meta")
    assert str(loadguard.audit(pipeline)).startswith("vae: decoder.conv_out.weight, decoder.conv_out.bias: on the meta")


def with_extras(model_class, names):
    """A subclass with a generated tree of weights, under a name that a pipeline can import."""

    def __init__(self, *args, **kwargs):
        model_class.__init__(self, *args, **kwargs)
        for name in names:
            *path, leaf = name.split(".")
            owner = self
            for step in path:
                owner = owner._modules.setdefault(step, nn.Module())
            owner.register_parameter(leaf, nn.Parameter(torch.full((2,), 0.5)))

    __init__.__signature__ = inspect.signature(model_class.__init__)
    generated.Part = type("Part", (model_class,), {"__init__": __init__, "__module__": generated.__name__})
    return generated.Part


generated = sys.modules["generated_parts"] = types.ModuleType("generated_parts")
generated.__file__ = __file__  # transformers 5.0 reads the source of a class
generated.ModelMixin, generated.PreTrainedModel = diffusers.ModelMixin, transformers.PreTrainedModel


@KEY_EXAMPLES
@given(
    component=st.sampled_from(["unet", "vae", "text_encoder", "safety_checker"]),
    tree=trees(),
    wrapper=wrapper_prefixes,
    lost=st.none() | st.integers(0, 1000),
    stray=st.none() | names(),
    dtype=st.sampled_from([torch.float32, torch.bfloat16]),
    low_memory=st.booleans(),
)
def test_any_component_is_exact_or_refused(saved, component, tree, wrapper, lost, stray, dtype, low_memory):
    original = getattr(saved[1], component)
    taken = {*dir(original), *dir(nn.Module()), "text_model", "clip", "model"}
    extras = {name: torch.randn(2) for name in tree if name.split(".")[0] not in taken and is_free(name)}
    expected = original.state_dict() | extras
    assume(is_sortable([*expected, "stray"]))
    with tempfile.TemporaryDirectory() as scratch:
        folder = shutil.copytree(saved[0], Path(scratch, "pipeline"))
        index = json.loads((folder / "model_index.json").read_text())
        index[component] = [generated.__name__, with_extras(type(original), extras).__name__]
        (folder / "model_index.json").write_text(json.dumps(index))
        (file,) = (folder / component).glob("*.safetensors")
        state = load_file(file) | extras
        lost_key = None if lost is None else list(state)[~lost % len(state)]
        state = {wrapper + key: value.clone() for key, value in state.items() if key != lost_key}
        write(state | ({f"stray.{stray}": torch.ones(1)} if stray else {}), file)
        try:
            pipeline = Pipeline.from_pretrained(folder, torch_dtype=dtype, low_cpu_mem_usage=low_memory)
        except LoadError as error:
            assert [finding.name for finding in error.findings] == [lost_key]
            assert component in str(error)
            return
        assert loadguard.audit(pipeline, deep=True).ok
        loaded = getattr(pipeline, component).state_dict()
        assert loaded.keys() == expected.keys()
        for key, value in expected.items():
            assert key.endswith(lost_key or "\0") or torch.equal(loaded[key], value.to(dtype)), key


def is_free(name):
    return set(name.split(".")).isdisjoint(dir(nn.Module()))


class Custom(diffusers.ModelMixin, diffusers.ConfigMixin):
    @register_to_config
    def __init__(self, width=4):
        super().__init__()
        self.net = tiny.Net()
        self.proj = nn.Linear(width, width)
        self.register_buffer("derived", torch.ones_like(self.proj.weight) / 4, persistent=False)
        self.register_buffer("by_init", nn.init.constant_(torch.empty(3), 2.0), persistent=False)
        self.gain = nn.Parameter(torch.ones(2, 2))
        self.total = self.gain.sum().item()
        self.register_buffer("mixed", nn.functional.linear(torch.ones(2), self.gain).detach(), persistent=False)
        self.register_buffer("from_init", nn.init.uniform_(torch.empty(5), 3, 3)[1:4] * 2, persistent=False)


def save_custom(folder, lacking):
    eager = trained(Custom(width=5))
    eager.save_config(folder)
    write({key: value for key, value in eager.state_dict().items() if key != lacking}, folder / WEIGHTS)
    return eager


@pytest.mark.parametrize("options", [{}, {"low_cpu_mem_usage": False}, {"device_map": {"": "cpu"}}], ids=str)
@pytest.mark.parametrize("lacking", ["", "net.head.weight", "net.embed.weight"])
def test_computed_tensors_and_ties_match_an_eager_build(tmp_path, options, lacking):
    eager = save_custom(tmp_path, lacking)
    require_same(Custom.from_pretrained(tmp_path, **options), eager)


def test_a_load_inside_the_users_own_constructor_is_guarded_too(tmp_path):
    class Trainer(nn.Module):
        def __init__(self):
            super().__init__()
            self.model = Custom.from_pretrained(tmp_path)

    eager = save_custom(tmp_path, "net.head.weight")
    require_same(Trainer().model, eager)


def test_a_missing_weight_is_refused_unless_the_model_is_built_eagerly(tmp_path):
    save_custom(tmp_path, "proj.weight")
    with pytest.raises(LoadError, match=r"proj\.weight"):
        Custom.from_pretrained(tmp_path)
    assert 0 < Custom.from_pretrained(tmp_path, low_cpu_mem_usage=False).proj.weight.abs().max() < 0.5


@pytest.mark.skipif(not within(diffusers.__version__, ">=0.29"), reason="needs from_single_file with a local config")
def test_from_single_file_refuses_to_leave_a_weight_on_meta(tmp_path):
    eager = tiny.vae()
    eager.save_config(tmp_path)
    from diffusers.loaders.single_file_model import SINGLE_FILE_LOADABLE_CLASSES

    state = eager.state_dict()
    with pytest.MonkeyPatch.context() as patch:
        # The keys are diffusers' own already: the conversion from the original layout is not under test.
        entry = SINGLE_FILE_LOADABLE_CLASSES["AutoencoderKL"]
        patch.setitem(entry, "checkpoint_mapping_fn", lambda checkpoint, config, **options: dict(checkpoint))
        write(state, tmp_path / "vae.safetensors")
        require_same(type(eager).from_single_file(str(tmp_path / "vae.safetensors"), config=str(tmp_path)), eager)
        del state["decoder.conv_out.weight"]
        write(state, tmp_path / "less.safetensors")
        with pytest.raises(LoadError, match=r"AutoencoderKL from .*less\.safetensors: decoder\.conv_out\.weight"):
            type(eager).from_single_file(str(tmp_path / "less.safetensors"), config=str(tmp_path))
