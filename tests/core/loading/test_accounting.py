"""Every saved tensor is used, or is one that the model has no place for."""

import copy
import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import loadguard
from loadguard import LoadError

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")
nn = torch.nn

from loadguard.core.loading.account import account_of  # noqa: E402
from loadguard.reproductions import tiny  # noqa: E402
from loadguard.reproductions.tiny import require_same, trained  # noqa: E402

pytestmark = pytest.mark.usefixtures("guarded")
FP8 = torch.float8_e4m3fn


def bert(cls=transformers.BertForPreTraining, **settings):
    return trained(cls(transformers.BertConfig(**tiny.SMALL, vocab_size=16, max_position_embeddings=16, **settings)))


def llama():
    return trained(transformers.LlamaForCausalLM(transformers.LlamaConfig(**tiny.SMALL, vocab_size=32)))


def saved_as(model, folder, state):
    model.save_pretrained(folder)
    tiny.write(state, next(folder.glob("*.safetensors")))
    return folder


def renamed(model, old, new):
    return {key.replace(old, new): value for key, value in model.state_dict().items()}


@pytest.mark.parametrize(
    ("old", "new"),
    [("layers.0.", "layers.0._orig_module."), ("q_proj.", "q_proj.base_layer."), ("_proj.", "_proj.linear.")],
)
def test_keys_inside_any_wrapper_are_delivered(old, new, tmp_path):
    eager = llama()
    model = type(eager).from_pretrained(saved_as(eager, tmp_path, renamed(eager, old, new)))
    require_same(model, eager)
    assert account_of(model).renamed and not account_of(model).unused


def test_so_are_keys_under_one_common_prefix(tmp_path):
    eager = tiny.clip()
    require_same(type(eager).from_pretrained(saved_as(eager, tmp_path, eager.state_dict(prefix="net.clip."))), eager)


def test_an_adapter_around_a_saved_layer_is_not_dropped(tmp_path):
    eager = llama()
    adapter = "model.layers.0.self_attn.q_proj.lora_B.default.weight"
    saved_as(eager, tmp_path, renamed(eager, "q_proj.", "q_proj.base_layer.") | {adapter: torch.ones(16, 2)})
    with pytest.raises(LoadError, match=r"lora_B.*adapter"):
        type(eager).from_pretrained(tmp_path)
    with loadguard.allow("*.lora_*"):
        require_same(type(eager).from_pretrained(tmp_path), eager)


@pytest.mark.parametrize(
    ("build", "old", "new"),
    [
        (tiny.clip, "text_model.", "text_encoder."),
        (tiny.clip, "text_projection.", "projection_of_text."),
        (llama, "model.layers.", "transformer.h."),
        (llama, "self_attn.", "attention."),
        (llama, "input_layernorm.weight", "input_layernorm.scale"),
        (llama, "embed_tokens.", "wte."),
        (llama, "lm_head.", "output."),
    ],
)
def test_a_part_that_is_saved_under_another_name_is_refused_with_both_names(build, old, new, tmp_path):
    eager = build()
    saved_as(eager, tmp_path, state := renamed(eager, old, new))
    with pytest.raises(LoadError) as caught:
        type(eager).from_pretrained(tmp_path)
    assert old in str(caught.value) and new in str(caught.value)
    for pattern in (f"*{old}*", f"*{new}*"):
        with loadguard.allow(pattern):
            account = account_of(type(eager).from_pretrained(tmp_path))
        assert set(account.unused) == state.keys() - eager.state_dict().keys()
        assert set(account.drawn) == eager.state_dict().keys() - state.keys()


def test_fused_projections_are_refused(tmp_path):
    state = (eager := llama()).state_dict()
    parts = [state.pop(f"model.layers.0.self_attn.{name}_proj.weight") for name in "qkv"]
    saved_as(eager, tmp_path, state | {"model.layers.0.self_attn.qkv.weight": torch.cat(parts)})
    with pytest.raises(LoadError, match=r"q_proj.*qkv"):
        type(eager).from_pretrained(tmp_path)


@pytest.mark.parametrize(
    ("cls", "settings", "is_head"),
    [
        (transformers.BertModel, {}, True),
        (transformers.BertForSequenceClassification, {"num_labels": 16}, True),
        (transformers.BertForTokenClassification, {"num_labels": 16}, True),
        (transformers.BertModel, {"is_decoder": True, "add_cross_attention": True}, False),
        (transformers.BertForSequenceClassification, {"num_hidden_layers": 2}, False),
    ],
)
def test_new_layers_for_fine_tuning_are_what_they_are_without_us(cls, settings, is_head, stock, tmp_path):
    """All of these layers have the shape of the unused `cls.predictions.transform.dense`."""
    bert(transformers.BertForMaskedLM).save_pretrained(tmp_path)
    with stock():
        torch.manual_seed(0)
        expected = cls.from_pretrained(tmp_path, **settings)
    torch.manual_seed(0)
    model = cls.from_pretrained(tmp_path, **settings)
    require_same(model, expected)
    account = account_of(model)
    assert account.drawn and (account.new_head == account.drawn) == is_head
    assert "cls.predictions.transform.dense.weight" in account.unused


def test_the_parts_of_another_class_are_not_taken_for_misnamed_ones(tmp_path):
    config = transformers.BlipConfig(
        text_config={**tiny.TEXT, "encoder_hidden_size": 16}, vision_config=dict(tiny.VISION)
    )
    (eager := trained(transformers.BlipForConditionalGeneration(config))).save_pretrained(tmp_path)
    require_same(transformers.BlipModel.from_pretrained(tmp_path).vision_model, eager.vision_model)


def test_a_head_that_was_saved_as_a_tie_is_tied_though_its_class_no_longer_says_so(tmp_path):
    config = transformers.LukeConfig(**tiny.SMALL, vocab_size=16, entity_vocab_size=4, entity_emb_size=4)
    state = (eager := trained(transformers.LukeForMaskedLM(config))).state_dict()
    del state["lm_head.decoder.weight"]  # as transformers 4 saves it
    model = type(eager).from_pretrained(saved_as(eager, tmp_path, state))
    assert model.lm_head.decoder.weight is model.get_input_embeddings().weight
    assert torch.equal(model.lm_head.decoder.weight, eager.get_input_embeddings().weight)


def test_a_healthy_load_has_nothing_to_account_for(tmp_path):
    (eager := bert()).save_pretrained(tmp_path)
    account = account_of(type(eager).from_pretrained(tmp_path))
    assert (account.unused, account.drawn) == ((), ())


def test_a_wrapped_head_of_another_size_stays_unused(tmp_path):
    eager = bert(transformers.BertForSequenceClassification)
    saved_as(eager, tmp_path, renamed(eager, "classifier.", "classifier.module."))
    model = type(eager).from_pretrained(tmp_path, num_labels=5)
    assert account_of(model).new_head == ("classifier.weight", "classifier.bias")


def test_a_file_with_no_tensors_is_refused_but_an_empty_state_dict_is_not(tmp_path):
    eager = llama()
    with pytest.raises(LoadError, match="holds no tensor"):
        type(eager).from_pretrained(saved_as(eager, tmp_path, {}))
    assert type(eager).from_pretrained(None, config=eager.config, state_dict={}).lm_head.weight.isfinite().all()


@pytest.mark.parametrize("ignore", [False, True])
def test_the_placeholders_of_zero3_are_refused(ignore, tmp_path):
    eager = llama()
    saved_as(eager, tmp_path, eager.state_dict() | {"model.layers.0.mlp.up_proj.weight": torch.empty(0)})
    with pytest.raises(LoadError, match=r"up_proj\.weight: an empty placeholder"):
        type(eager).from_pretrained(tmp_path, ignore_mismatched_sizes=ignore)


def test_an_index_is_checked_when_its_shards_are_in_a_subfolder(tmp_path):
    from safetensors.torch import load_file

    (eager := llama()).save_pretrained(tmp_path, max_shard_size="4KB")
    index, lost = tmp_path / "model.safetensors.index.json", "model.layers.0.mlp.up_proj.weight"
    content = json.loads(index.read_text())
    (tmp_path / "weights").mkdir()
    for shard in tmp_path.glob("*.safetensors"):
        tiny.write({k: v for k, v in load_file(shard).items() if k != lost}, tmp_path / "weights" / shard.name)
    content["weight_map"] = {key: f"weights/{shard}" for key, shard in content["weight_map"].items()}
    index.write_text(json.dumps(content))
    with pytest.raises(LoadError, match=r"up_proj\.weight: in the index but in no shard"):
        type(eager).from_pretrained(tmp_path)


class Halves(nn.Module):
    def __init__(self):
        super().__init__()
        self.left, self.right = nn.Linear(4, 2, bias=False), nn.Linear(4, 2, bias=False)

    def _load_from_state_dict(self, state, prefix, *rest):
        if f"{prefix}both" in state:
            state[f"{prefix}left.weight"], state[f"{prefix}right.weight"] = state.pop(f"{prefix}both").chunk(2)
        super()._load_from_state_dict(state, prefix, *rest)


@pytest.mark.parametrize("is_pickle", [False, True])
def test_a_module_converts_its_old_keys(is_pickle, tmp_path):
    class Model(tiny.custom_base()):
        def __init__(self, config):
            super().__init__(config)
            self.first, self.halves = nn.Linear(4, 4), Halves()
            self.post_init()

    eager = trained(Model(Model.config_class()))
    state = eager.state_dict()
    state["halves.both"] = torch.cat([state.pop("halves.left.weight"), state.pop("halves.right.weight")])
    eager.config.save_pretrained(tmp_path)
    torch.save(state, tmp_path / "pytorch_model.bin") if is_pickle else tiny.write(
        state, tmp_path / "model.safetensors"
    )
    model = Model.from_pretrained(tmp_path, low_cpu_mem_usage=True)
    require_same(model, eager)
    assert account_of(model)[1:] == ((), (), ())


def with_codes(model, ending, name="weight_scale", dtype=FP8, per_row=False):
    """The state dict in codes and scales. `model` gets the weights that they stand for."""
    torch.use_deterministic_algorithms(torch.__version__ >= "2.13")  # old torch cannot fill empty fp8 memory
    state = copy.deepcopy(model.state_dict())
    for key in [key for key in state if key.endswith(f"{ending}.weight")]:
        scale = (state[key].abs().amax(1, keepdim=True) if per_row else state[key].abs().max()) / 100
        state[key], state[key.removesuffix("weight") + name] = (state[key] / scale).to(dtype), scale
        model.get_parameter(key).data = state[key].float() * scale
    return state


@pytest.mark.parametrize(
    ("name", "per_row"), [("weight_scale", False), ("weight_scale", True), ("scale_weight", False)]
)
def test_fp8_codes_are_multiplied_by_their_scales(name, per_row, tmp_path):
    state = with_codes(eager := llama(), "up_proj", name, per_row=per_row)
    require_same(type(eager).from_pretrained(saved_as(eager, tmp_path, state)), eager)


def test_in_diffusers_too(tmp_path):
    pytest.importorskip("diffusers")
    state = with_codes(eager := tiny.vae(), "to_q")
    require_same(type(eager).from_pretrained(saved_as(eager, tmp_path, state)), eager)


def test_scales_of_an_uncertain_format_are_refused(tmp_path):
    state = with_codes(eager := llama(), "up_proj", "weight_scale_inv")
    with pytest.raises(LoadError, match=r"up_proj\.weight_scale_inv: the scale of a quantised weight"):
        type(eager).from_pretrained(saved_as(eager, tmp_path, state))


@pytest.mark.parametrize("dtype", [FP8, torch.int8])
def test_load_state_dict_refuses_to_cast_codes_unless_the_caller_applies_the_scales(dtype):
    model = nn.Sequential(nn.Linear(4, 4))
    state = with_codes(model, "0", dtype=dtype)
    with pytest.raises(LoadError, match=r"0\.weight_scale"):
        model.load_state_dict(state, strict=False)
    with loadguard.allow("*_scale"):
        assert model.load_state_dict(state, strict=False).unexpected_keys == ["0.weight_scale"]
    model.requires_grad_(False).load_state_dict(state, strict=False, assign=True)
    assert model[0].weight.dtype == dtype


def test_an_old_key_that_equals_its_buffer_is_accepted():
    model = tiny.Net()
    model.load_state_dict(model.state_dict() | {"steps": model.steps.clone()})
    with pytest.raises(RuntimeError, match=r'Unexpected key.*"steps"'):
        model.load_state_dict(model.state_dict() | {"steps": model.steps + 1})


def test_a_lenient_load_finds_the_model_under_one_prefix_and_only_then():
    eager, model = trained(tiny.Net()), tiny.Net()
    both = eager.state_dict(prefix="model.") | eager.state_dict(prefix="average.")
    assert len(model.load_state_dict(both, strict=False).unexpected_keys) == len(both)
    result = model.load_state_dict(eager.state_dict(prefix="model.") | {"loss.weight": torch.ones(1)}, strict=False)
    assert result == ([], ["loss.weight"])
    require_same(model, eager)
    wrapper = nn.ModuleDict({"net": tiny.Net()})
    wrapper.load_state_dict(eager.state_dict(), strict=False)
    require_same(wrapper.net, eager)


def test_the_hub_mixin_refuses_a_partial_fit_and_takes_a_new_head(tmp_path):
    import huggingface_hub

    class Model(nn.Module, huggingface_hub.PyTorchModelHubMixin):
        def __init__(self):
            super().__init__()
            self.stem, self.body, self.head = nn.Linear(2, 3), nn.Linear(3, 4), nn.Linear(4, 4)

    eager = trained(Model())
    require_same(Model.from_pretrained(saved_as(eager, tmp_path, renamed(eager, "head.", "old."))).body, eager.body)
    for state, names in ((renamed(eager, "stem.", "first."), r"stem\.weight.*first\.weight"), ({}, "holds no tensor")):
        with pytest.raises(LoadError, match=names):
            Model.from_pretrained(saved_as(eager, tmp_path, state))


def test_a_hundred_thousand_keys_are_accounted_for():
    from loadguard.core.loading.partial_fit import Item, findings

    count = 50_000
    missing = [Item(f"h.{n}.a.weight", f"h.{n}.a.weight", (4, 4)) for n in range(count)]
    unused = [Item(f"h.{n}.b.weight", f"h.{n}.b.weight", (4, 4)) for n in range(count)]
    assert len(findings(missing, unused, {f"h.{n}.norm": (4,) for n in range(count)}, "", "")) == count


@pytest.fixture(scope="module")
def models():
    return {}


@settings(max_examples=40)
@given(data=st.data(), kind=st.sampled_from(["clip", "unet"]), change=st.sampled_from(["drop", "rename", "wrap"]))
def test_a_changed_branch_is_exact_or_refused(models, tmp_path_factory, data, kind, change):
    if kind == "unet":
        pytest.importorskip("diffusers")
    eager = models[kind] = models.get(kind) or getattr(tiny, kind)()
    state = eager.state_dict()
    branch = data.draw(
        st.sampled_from([name for name, m in eager.named_modules() if name and any(True for _ in m.parameters())])
    )
    moved = {"drop": None, "rename": f"{branch}_old.", "wrap": f"{branch}.inner."}[change]
    changed = {k: v for k, v in state.items() if not k.startswith(f"{branch}.")}
    changed |= {moved + k[len(branch) + 1 :]: v for k, v in state.items() if moved and k not in changed}
    try:
        model = type(eager).from_pretrained(saved_as(eager, tmp_path_factory.mktemp("branch"), changed))
    except LoadError as error:
        assert all(finding.name.startswith(f"{branch}.") for finding in error.findings)
        return
    if change == "drop":  # nothing lies unused, so transformers' own rule holds
        assert set(account_of(model).drawn) == state.keys() - changed.keys()
    else:
        require_same(model, eager)
