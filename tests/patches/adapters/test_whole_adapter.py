"""An adapter loads whole, or the model is as it was."""

import copy

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import loadguard
from loadguard import LoadError
from loadguard.catalogue import within

torch = pytest.importorskip("torch")
peft = pytest.importorskip("peft")
transformers = pytest.importorskip("transformers")
diffusers = pytest.importorskip("diffusers")

from loadguard.reproductions import tiny  # noqa: E402

pytestmark = pytest.mark.usefixtures("guarded")
IDS = torch.tensor([[0, 5, 9, 1]])
FILE = "adapter_model.safetensors"
BOTH = {"target_modules": ["q_proj", "v_proj"]}


@torch.no_grad()
def output(model):
    if isinstance(model, diffusers.ModelMixin):
        return model(torch.linspace(-1, 1, 256).view(1, 4, 8, 8), 3, torch.ones(1, 2, 16)).sample
    return model.eval()(input_ids=IDS)[0]


def traces(model):
    modules = [(name, type(m), sorted(vars(m))) for name, m in model.named_modules()]
    weights = [(name, id(w), w.requires_grad, w.is_meta or w.tolist()) for name, w in model.named_parameters()]
    return modules, weights, list(getattr(model, "peft_config", ()))


def adapter_of(base, folder, name="default", **settings):
    adapted = peft.get_peft_model(copy.deepcopy(base), tiny.lora(**settings), adapter_name=name)
    adapted.save_pretrained(folder)
    return adapted


def through_peft(base, folder):
    return peft.PeftModel.from_pretrained(base, folder)


def through_transformers(base, folder):
    base.load_adapter(str(folder))
    return base


LOADERS = [through_peft, through_transformers]


def changed(state, data):
    """Returns whether every tensor is still there, and the new state."""
    key = data.draw(st.sampled_from(sorted(state)))
    layer = key.partition("lora_")[0]
    kind = data.draw(st.sampled_from(["keep", "drop", "rename", "rename layer", "wrap", "wrap all", "prefix", "empty"]))
    new = {
        "keep": lambda k: k,
        "drop": lambda k: None if k == key else k,
        "rename": lambda k: k.replace(".lora_", "_old.lora_") if k == key else k,
        "rename layer": lambda k: k.replace(".lora_", "_old.lora_") if k.startswith(layer) else k,
        "wrap": lambda k: k.replace(".lora_", ".module.lora_") if k.startswith(layer) else k,
        "wrap all": lambda k: k.replace(".", "._orig_mod.", 1),
        "prefix": lambda k: f"base_model.model.{k}",
        "empty": lambda k: None,
    }[kind]
    return kind, {new(k): value for k, value in state.items() if new(k)}


@settings(max_examples=40)
@given(data=st.data(), load=st.sampled_from(LOADERS))
def test_an_adapter_for_clip_is_exact_or_refused(tmp_path_factory, data, load):
    base, folder = tiny.clip_text(), tmp_path_factory.mktemp("adapter")
    adapted = adapter_of(base, folder, **BOTH)
    kind, state = changed(peft.get_peft_model_state_dict(adapted), data)
    tiny.write(state, folder / FILE)
    before = traces(base)
    try:
        model = load(base, folder)
    except LoadError:
        assert kind != "keep" and traces(base) == before
    else:
        assert torch.equal(output(model), output(adapted))


@pytest.mark.parametrize("load", LOADERS)
@pytest.mark.parametrize("prefix", ["", "base_model.model."])
def test_an_adapter_of_which_the_library_would_place_no_key_is_loaded(load, prefix, tmp_path):
    adapted = adapter_of(base := tiny.clip_text(), tmp_path, **BOTH)
    tiny.write({prefix + key: value for key, value in peft.get_peft_model_state_dict(adapted).items()}, tmp_path / FILE)
    assert torch.equal(output(load(base, tmp_path)), output(adapted))


@pytest.fixture(scope="module")
def shared():
    return {}


def pipeline_and_lora(shared):
    if not shared:
        shared["pipeline"] = pipeline = tiny.stable_diffusion()
        shared["unet"], shared["text_encoder"] = unet, encoder = copy.deepcopy((pipeline.unet, pipeline.text_encoder))
        unet.add_adapter(tiny.lora(target_modules=["to_q"]))
        encoder.add_adapter(tiny.lora(target_modules=["q_proj", "k_proj", "v_proj", "out_proj"]))
        states = {name: peft.get_peft_model_state_dict(shared[name]) for name in ("unet", "text_encoder")}
        states["text_encoder"] = tiny.with_text_level(states["text_encoder"])
        shared["state"] = {f"{name}.{key}": value for name, state in states.items() for key, value in state.items()}
    return copy.deepcopy(shared["pipeline"]), dict(shared["state"])


@settings(max_examples=25)
@given(data=st.data())
def test_an_adapter_for_a_pipeline_is_exact_or_refused(shared, data):
    pipeline, state = pipeline_and_lora(shared)
    kind, state = changed(state, data)
    before = traces(pipeline.unet), traces(pipeline.text_encoder)
    try:
        pipeline.load_lora_weights(state)
    except (LoadError, ValueError, KeyError, IndexError):  # the libraries refuse some themselves
        assert kind != "keep" and (traces(pipeline.unet), traces(pipeline.text_encoder)) == before
    else:
        for name in ("unet", "text_encoder"):
            assert torch.equal(output(getattr(pipeline, name)), output(shared[name]))


@pytest.mark.parametrize("offload", ["enable_model_cpu_offload", "enable_sequential_cpu_offload", None])
def test_a_server_goes_on_after_a_bad_upload(shared, offload):
    pipeline, state = pipeline_and_lora(shared)
    pipeline.register_modules(safety_checker=None)
    pipeline.load_lora_weights(state, adapter_name="good")
    if offload:

        def enable(**_):
            if "sequential" not in offload:
                return type(pipeline).enable_model_cpu_offload(pipeline, device="cpu")
            for model in pipeline.unet, pipeline.text_encoder, pipeline.vae:  # its own method needs an accelerator
                pytest.importorskip("accelerate").cpu_offload(model, torch.device("cpu"))

        setattr(pipeline, offload, enable)
        enable()
    pipeline.set_progress_bar_config(disable=True)

    def image():
        return pipeline("a", num_inference_steps=1, output_type="pt", generator=torch.manual_seed(0)).images

    expected = image()
    bad = dict(state)
    del bad[next(key for key in state if key.startswith("text_encoder") and "lora_A" in key)]
    with pytest.raises(LoadError, match="lora_A"):
        pipeline.load_lora_weights(bad, adapter_name="upload")
    assert torch.equal(image(), expected)
    pipeline.load_lora_weights(state, adapter_name="upload")


def test_a_lora_that_was_saved_from_the_unet_alone_reaches_it(shared):
    pipeline, state = pipeline_and_lora(shared)
    bare = {key.removeprefix("unet."): value for key, value in state.items() if key.startswith("unet.")}
    unet = copy.deepcopy(pipeline.unet)
    pipeline.load_lora_weights(bare)
    assert torch.equal(output(pipeline.unet), output(shared["unet"]))
    if hasattr(unet, "load_lora_adapter"):
        unet.load_lora_adapter(bare)
        assert torch.equal(output(unet), output(shared["unet"]))


@pytest.mark.skipif(within(diffusers.__version__, "<0.29"), reason="it fails on such keys itself")
def test_keys_for_a_component_that_the_pipeline_lacks_are_refused(shared):
    pipeline, state = pipeline_and_lora(shared)
    state["transformer.blocks.0.lora_A.weight"] = torch.ones(2, 2)
    with pytest.raises(LoadError, match=r"transformer\.blocks\.0"):
        pipeline.load_lora_weights(state)
    with loadguard.allow("transformer.*"):
        pipeline.load_lora_weights(state)
    assert torch.equal(output(pipeline.unet), output(shared["unet"]))


def test_an_adapter_that_is_there_keeps_its_values_when_its_replacement_is_bad(tmp_path):
    base = tiny.clip_text()
    state = peft.get_peft_model_state_dict(adapter_of(base, tmp_path, **BOTH))
    model = peft.get_peft_model(base, tiny.lora(**BOTH))
    before, last = traces(model), max(state)
    for bad, error in (
        ({k: v for k, v in state.items() if k != last}, LoadError),
        ({**state, last: torch.ones(1, 1)}, RuntimeError),
    ):
        tiny.write(bad, tmp_path / FILE)
        with pytest.raises(error, match="v_proj"):
            model.load_adapter(tmp_path, "default")
        assert traces(model) == before


def test_a_caller_may_set_an_adapter_in_pieces(tmp_path):
    base = tiny.clip_text()
    adapted, model = adapter_of(base, tmp_path), peft.get_peft_model(base, tiny.lora())
    state = peft.get_peft_model_state_dict(adapted)
    for key, value in state.items():
        peft.set_peft_model_state_dict(model, {key: value})
    assert torch.equal(output(model), output(adapted))
    with pytest.raises(LoadError, match="reaches no layer"):
        peft.set_peft_model_state_dict(model, {key.replace("q_proj", "query"): value for key, value in state.items()})


@pytest.mark.parametrize("name", ["lora", "q", "encoder"])
def test_an_adapter_may_have_any_name(name, tmp_path):
    base = tiny.clip_text()
    adapted = adapter_of(base, tmp_path, name)
    assert torch.equal(output(through_peft(base, tmp_path / name)), output(adapted))


@pytest.mark.parametrize("settings", [{"init_lora_weights": "pissa"}, {"bias": "all"}])
@pytest.mark.skipif(within(peft.__version__, "<0.18"), reason="it has no PiSSA, or refuses a second bias itself")
def test_one_adapter_does_not_change_another(settings, tmp_path):
    base = tiny.clip_text()
    first = adapter_of(base, tmp_path / "first")
    tiny.trained(adapter_of(base, tmp_path / "second", **settings)).save_pretrained(tmp_path / "second")
    model = through_peft(base, tmp_path / "first")
    with pytest.raises(LoadError, match=r"change.* the adapter 'default'"):
        model.load_adapter(tmp_path / "second", "second")
    assert torch.equal(output(model), output(first))


@pytest.mark.parametrize("is_merged", [False, True])
@pytest.mark.parametrize("has_base", [False, True])
def test_an_adapter_is_not_applied_to_the_weights_that_it_was_merged_into(is_merged, has_base, tmp_path):
    base, folder = tiny.clip_text(), tmp_path / "out"
    if has_base:
        base.save_pretrained(tmp_path / "base")
        base = type(base).from_pretrained(tmp_path / "base")
    adapted = adapter_of(base, tmp_path / "adapter", lora_alpha=0.1 if has_base else 8, **BOTH)
    expected = output(adapted)
    (adapted.merge_and_unload() if is_merged else base).save_pretrained(folder)
    model = type(base).from_pretrained(folder)
    for file in (tmp_path / "adapter").iterdir():
        file.rename(folder / file.name)
    if is_merged:
        with pytest.raises(LoadError, match="a second time"):
            through_peft(model, folder)
    else:
        model = through_peft(model, folder)
    assert torch.allclose(output(model), expected, atol=1e-4)
