"""transformers' from_pretrained: every key on its tensor, and every other tensor as the constructor makes it."""

import json
import logging
import tempfile
from pathlib import Path
from unittest import mock

import pytest
from hypothesis import assume, example, given
from hypothesis import strategies as st

import loadguard
from loadguard import LoadError
from loadguard.catalogue import within

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")
nn = torch.nn

from loadguard.reproductions import tiny  # noqa: E402
from loadguard.reproductions.tiny import require_same, trained, write  # noqa: E402
from tests.strategies import KEY_EXAMPLES, is_sortable, trees, wrapper_prefixes  # noqa: E402

pytestmark = pytest.mark.usefixtures("guarded")
Base = tiny.custom_base()
BOTH_LOADERS = pytest.mark.parametrize("low_memory", [False, True])
# From 4.52, transformers reads .bin files only on torch 2.6 or later.
READS_BIN = within(torch.__version__, ">=2.6") or within(transformers.__version__, "<4.52")


def save(state, folder, config, kind="safetensors", shards=1):
    config.save_pretrained(folder)
    stem = "model" if kind == "safetensors" else "pytorch_model"
    files = [f"{stem}-{i + 1:05}-of-{shards:05}.{kind}" for i in range(shards)] if shards > 1 else [f"{stem}.{kind}"]
    weight_map = {key: files[index % shards] for index, key in enumerate(state)}
    for file in files:
        part = {key: value for key, value in state.items() if weight_map[key] == file}
        (write if kind == "safetensors" else torch.save)(part, Path(folder, file))
    if shards > 1:
        Path(folder, f"{stem}.{kind}.index.json").write_text(json.dumps({"metadata": {}, "weight_map": weight_map}))


KINDS = {
    "vector": lambda: nn.Parameter(torch.full((3,), 0.5)),
    "scalar": lambda: nn.Parameter(torch.tensor(0.25)),
    "integer": lambda: torch.arange(3),
    "buffer": lambda: torch.full((2,), 1.5),
}


def add_extras(model, extras):
    for name, kind in extras.items():
        *path, leaf = name.split(".")
        owner = model
        for part in path:
            if part not in owner._modules:
                owner.add_module(part, nn.Module())
            owner = owner.get_submodule(part)
        tensor = model.text_projection.weight if kind == "tied" else KINDS[kind]()
        (owner.register_parameter if isinstance(tensor, nn.Parameter) else owner.register_buffer)(leaf, tensor)


class OddClip(transformers.CLIPModel):
    def __init__(self, config):
        super().__init__(config)
        add_extras(self, config.extras)


class Head(transformers.CLIPPreTrainedModel):
    def __init__(self, config):
        super().__init__(config)
        self.clip = OddClip(config)
        self.text_projection = nn.Linear(16, 8, bias=False)  # a name that the base model has too
        self.post_init()


def odd(model_class, extras, dtype):
    config = tiny.clip_config()
    config.extras = extras
    model = trained(model_class(config))
    for name, buffer in model.named_buffers():
        if not name.endswith("position_ids"):
            buffer += 2
    return model.to(dtype)


PLAIN = {
    "wrapper": "",
    "drops_extra": False,
    "has_stray": False,
    "kind": "safetensors",
    "shards": 1,
    "dtype": torch.float32,
}


TAKEN = {*dir(transformers.CLIPModel), *dir(tiny.clip()), "clip", "stray"}


def extras_of(names):
    free = [name for name in names if name.split(".")[0] not in TAKEN and not {*name.split(".")} & {*dir(nn.Module())}]
    return st.fixed_dictionaries(dict.fromkeys(free, st.sampled_from([*KINDS, "tied"])))


@KEY_EXAMPLES
@given(
    extras=trees().flatmap(extras_of),
    classes=st.sampled_from([(OddClip, OddClip), (Head, Head), (OddClip, Head), (Head, OddClip)]),
    wrapper=wrapper_prefixes,
    drops_extra=st.booleans(),
    has_stray=st.booleans(),
    kind=st.sampled_from(["safetensors", "bin"] if READS_BIN else ["safetensors"]),
    shards=st.sampled_from([1, 3]),
    dtype=st.sampled_from([torch.float32, torch.bfloat16]),
    memory=st.sampled_from(["default", "low", "cpu", "disk", "disk modules"]),
)
@example(extras={"scale": "vector", "a.0.b.c": "tied"}, classes=(OddClip, OddClip), memory="disk modules", **PLAIN)
@example(extras={"a.0": "tied", "a.1": "tied"}, classes=(OddClip, OddClip), memory="disk modules", **PLAIN)
@example(extras={"clip_scale": "vector"}, classes=(Head, OddClip), memory="low", **PLAIN)
def test_any_keys_with_any_options_load_exactly(
    extras, classes, wrapper, drops_extra, has_stray, kind, shards, dtype, memory
):
    saved, model_class = odd(classes[0], extras, dtype), classes[1]
    state = dict(saved.state_dict())
    expected = odd(model_class, extras, dtype)
    same_class = classes[0] is classes[1]
    (expected if same_class else getattr(expected, "clip", expected)).load_state_dict(
        (saved if same_class else getattr(saved, "clip", saved)).state_dict()
    )
    if drops_extra and extras:
        name, extra = next(iter(extras.items()))
        del state[name if classes[0] is OddClip else f"clip.{name}"]
        if extra != "tied":
            getattr(expected, "clip", expected).state_dict()[name].copy_(KINDS[extra]())
    if has_stray:
        state["stray.weight"] = torch.ones(2)
    assume(is_sortable([*state, *expected.state_dict()]))
    with tempfile.TemporaryDirectory() as folder:
        save({wrapper + key: value for key, value in state.items()}, folder, saved.config, kind, shards)
        options = {"torch_dtype": dtype, "low_cpu_mem_usage": memory != "default"}
        if memory == "cpu":
            options["device_map"] = "cpu"
        elif memory.startswith("disk"):
            base = "clip." if model_class is Head else ""
            owner = getattr(expected, "clip", expected)
            on_disk = [*owner._parameters, *owner._buffers] if memory == "disk" else list(owner._modules)[1:]
            places = {base + name: "cpu" for name in (*owner._parameters, *owner._buffers, *owner._modules)}
            places |= {base + name: "disk" for name in on_disk} | ({"text_projection": "cpu"} if base else {})
            options |= {"device_map": places, "offload_folder": f"{folder}/offload"}
        model = model_class.from_pretrained(folder, **options)
        assert loadguard.audit(model, deep=True).ok
        if classes == (OddClip, Head):
            assert not torch.equal(model.text_projection.weight, saved.text_projection.weight)
            model, expected = model.clip, expected.clip
        if memory != "disk modules":
            require_same(model, expected)
            return
        eager = tiny.tensors_of(expected)
        for name, module in model.named_modules():
            if getattr(getattr(module, "_hf_hook", None), "offload", False):
                module._hf_hook.pre_forward(module)
            for key, tensor in (*module.named_parameters(name, False), *module.named_buffers(name, False)):
                assert torch.equal(tensor, eager[key]), key


@BOTH_LOADERS
def test_a_healthy_load_is_the_same_as_stock_and_says_nothing(tmp_path, stock, caplog, low_memory):
    caplog.set_level(logging.INFO, "loadguard")
    transformers.BertModel(transformers.BertConfig(vocab_size=32, **tiny.SMALL)).save_pretrained(tmp_path)

    def load():
        torch.manual_seed(1)
        options = {"low_cpu_mem_usage": low_memory, "output_loading_info": True}
        return *transformers.BertForSequenceClassification.from_pretrained(tmp_path, **options), torch.get_rng_state()

    with stock():
        expected, expected_info, expected_state = load()
    if any(parameter.is_meta for parameter in expected.parameters()):
        pytest.skip("this load is not healthy on this version")
    model, info, state = load()
    require_same(model, expected)
    assert (info, torch.equal(state, expected_state)) == (expected_info, True)
    assert [sorted(vars(m)) for m in model.modules()] == [sorted(vars(m)) for m in expected.modules()]
    assert not [record for record in caplog.records if record.name == "loadguard"]


@BOTH_LOADERS
def test_init_weights_is_run_on_the_modules_that_stock_runs_it_on(tmp_path, stock, low_memory):
    visited = []

    class Nested(Base):
        def __init__(self, config):
            super().__init__(config)
            self.model = nn.ModuleDict({"text_model": nn.Linear(2, 2), "norm": nn.LayerNorm(2)})
            self.layers = nn.Sequential(nn.Sequential(nn.Linear(2, 2)), nn.ReLU())
            self.post_init()

        def _init_weights(self, module):
            visited.append(type(module))

    eager = tiny.saved(Nested, tmp_path)

    def load():
        visited.clear()
        require_same(Nested.from_pretrained(tmp_path, low_cpu_mem_usage=low_memory), eager)
        return list(visited)

    with stock():
        expected = load()
    assert load() == expected


@pytest.mark.skipif(not READS_BIN, reason="this transformers reads no .bin file on this torch")
def test_a_healthy_load_reads_its_file_no_more_often_than_stock(tmp_path, stock):
    eager = tiny.clip()
    save(eager.state_dict(), tmp_path, eager.config, "bin")

    def reads():
        with mock.patch("torch.load", wraps=torch.load) as spy:
            require_same(type(eager).from_pretrained(tmp_path), eager)
        return spy.call_count

    with stock():
        expected = reads()
    assert 0 < reads() <= expected


class Computing(Base):
    def __init__(self, config, width=4):
        super().__init__(config)
        self.net = tiny.Net()
        self.proj = nn.Linear(width, width)
        self.rates = torch.arange(3).div(4).tolist()
        self.register_buffer("derived", torch.ones_like(self.proj.weight) / 3, persistent=False)
        self.register_buffer("by_init", nn.init.constant_(torch.empty(3), 2.0), persistent=False)
        self.gain = nn.Parameter(torch.ones(2, 2))
        self.total = self.gain.sum().item()
        self.register_buffer("mixed", nn.functional.linear(torch.ones(2), self.gain).detach(), persistent=False)
        self.register_buffer("from_init", nn.init.uniform_(torch.empty(5), 3, 3)[1:4] * 2, persistent=False)
        self.register_buffer("real", torch.LongTensor([3, 1]), persistent=False)
        self.register_buffer("late", torch.ones(2), persistent=False)
        self.post_init()

    def _init_weights(self, module):
        super()._init_weights(module)
        if module is self:
            self.late.mul_(3)


@BOTH_LOADERS
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("lacking", ["", "net.embed.weight", "net.head.weight"])
def test_computed_tensors_and_ties_match_an_eager_build(tmp_path, low_memory, dtype, lacking):
    eager = trained(Computing._from_config(Base.config_class(), torch_dtype=dtype, width=5))
    save({key: value for key, value in eager.state_dict().items() if key != lacking}, tmp_path, eager.config)
    model = Computing.from_pretrained(tmp_path, width=5, torch_dtype=dtype, low_cpu_mem_usage=low_memory)
    require_same(model, eager)
    assert (model.rates, model.total) == (eager.rates, eager.total)


@BOTH_LOADERS
def test_an_attribute_that_the_constructor_puts_on_meta_stays_there(tmp_path, low_memory):
    class Templated(Base):
        def __init__(self, config):
            super().__init__(config)
            self.proj = nn.Linear(4, 4)
            self.template = torch.zeros(10**6, 10**6, device="meta")
            self.post_init()

    tiny.saved(Templated, tmp_path)
    assert Templated.from_pretrained(tmp_path, low_cpu_mem_usage=low_memory).template.is_meta


def test_a_peft_adapter_on_an_offloaded_model(tmp_path):
    peft = pytest.importorskip("peft")
    base = trained(transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=32, **tiny.SMALL)))
    base.save_pretrained(tmp_path / "base")
    eager = peft.get_peft_model(base, peft.LoraConfig(r=2, target_modules=["q_proj"], init_lora_weights=False)).eval()
    places = {"lm_head": "disk", "model": "cpu"}
    model = type(base).from_pretrained(tmp_path / "base", device_map=places, offload_folder=tmp_path / "offload")
    model = peft.get_peft_model(model, peft.LoraConfig(r=2, target_modules=["q_proj"]))
    peft.set_peft_model_state_dict(model, peft.get_peft_model_state_dict(eager))
    ids = torch.tensor([[1, 2, 3]])
    assert torch.allclose(model(ids).logits, eager(ids).logits, atol=1e-6)


class Growing(Base):
    def __init__(self, config):
        super().__init__(config)
        self.proj = nn.Linear(4, 4)
        self.head = nn.Linear(64, 64)
        self.rnn = nn.GRU(4, 4)
        self.query = nn.Parameter(torch.randn(50) + 10)
        self.post_init()


@BOTH_LOADERS
def test_new_layers_get_init_weights_or_else_their_constructors_initialisation(tmp_path, low_memory):
    eager = trained(Growing(Base.config_class()))
    save(eager.proj.state_dict(prefix="proj."), tmp_path, eager.config)
    model = Growing.from_pretrained(tmp_path, low_cpu_mem_usage=low_memory)
    require_same(model.proj, eager.proj)
    assert 0.015 < model.head.weight.std() < 0.025
    assert all(0.1 < weight.abs().max() <= 0.5 for weight in model.rnn.parameters())
    assert 9 < model.query.mean() < 11
    assert model.rnn(torch.ones(1, 4))[0].isfinite().all()


@BOTH_LOADERS
def test_new_layers_that_are_cast_or_computed_from_skipped_ones_are_initialised(tmp_path, low_memory):
    class Derived(Base):
        _keep_in_fp32_modules = ("exact",)

        def __init__(self, config):
            super().__init__(config)
            self.proj = nn.Linear(4, 4)
            self.exact = nn.Conv1d(4, 4, 1)
            self.normed = nn.utils.parametrizations.weight_norm(nn.Conv1d(4, 4, 1))
            self.doubled = nn.Parameter(self.exact.weight.detach() * 2)
            self.post_init()

    save(nn.Linear(4, 4).state_dict(prefix="proj."), tmp_path, Base.config_class())
    model = Derived.from_pretrained(tmp_path, low_cpu_mem_usage=low_memory, torch_dtype=torch.float16)
    assert all(0 < weight.abs().max() <= 1 for weight in model.parameters())


def test_a_new_parameter_that_nothing_initialises_is_an_error(tmp_path):
    class Careless(Base):
        def __init__(self, config):
            super().__init__(config)
            self.proj = nn.Linear(4, 4)
            self.table = nn.Parameter(torch.empty(8))
            self.post_init()

    save(nn.Linear(4, 4).state_dict(prefix="proj."), tmp_path, Base.config_class())
    with pytest.raises(LoadError, match="table: uninitialised"):
        Careless.from_pretrained(tmp_path, low_cpu_mem_usage=True)


@BOTH_LOADERS
def test_a_head_of_another_size_is_initialised_when_the_user_asks(tmp_path, low_memory):
    model_class = transformers.BertForSequenceClassification
    eager = trained(model_class(transformers.BertConfig(vocab_size=32, **tiny.SMALL)))
    eager.save_pretrained(tmp_path)
    model = model_class.from_pretrained(
        tmp_path, num_labels=5, ignore_mismatched_sizes=True, low_cpu_mem_usage=low_memory
    )
    require_same(model.bert, eager.bert)
    assert 0 < model.classifier.weight.abs().max() < 0.2


def test_a_checkpoint_of_which_no_key_matches_is_an_error(tmp_path):
    eager = tiny.clip()
    save({f"ema.{key}_": value for key, value in eager.state_dict().items()}, tmp_path, eager.config)
    with pytest.raises(LoadError, match=r"CLIPModel from .*ema\..*no key of the checkpoint"):
        type(eager).from_pretrained(tmp_path)


@pytest.mark.skipif(not within(transformers.__version__, "<4.51"), reason="later loaders run no hooks")
def test_a_model_whose_hook_renames_every_key_is_no_fault(tmp_path):
    def rename(state, *_):
        state.update({key.removeprefix("old."): value for key, value in list(state.items())})

    class Renaming(Growing):
        def __init__(self, config):
            super().__init__(config)
            self._register_load_state_dict_pre_hook(rename)

    eager = trained(Renaming(Base.config_class()))
    save(eager.state_dict(prefix="old."), tmp_path, eager.config)
    require_same(Renaming.from_pretrained(tmp_path), eager)


@BOTH_LOADERS
def test_legacy_names_are_still_renamed(tmp_path, low_memory):
    eager = trained(transformers.BertModel(transformers.BertConfig(vocab_size=32, **tiny.SMALL)))
    state = {f"module.bert.{k}".replace("Norm.weight", "Norm.gamma"): v for k, v in eager.state_dict().items()}
    save(state, tmp_path, eager.config)
    require_same(type(eager).from_pretrained(tmp_path, low_cpu_mem_usage=low_memory), eager)


@pytest.mark.parametrize("has_level", [False, True])
def test_a_clip_text_encoder_loads_with_or_without_its_old_level(tmp_path, has_level):
    eager, model = tiny.clip_text(), tiny.clip_text()
    state = {
        k if has_level else k[len("text_model.") :]: v for k, v in tiny.with_text_level(eager.state_dict()).items()
    }
    model.load_state_dict(state, strict=False)
    require_same(model, eager)
    save(state, tmp_path, eager.config)
    require_same(type(eager).from_pretrained(tmp_path), eager)


def tied_llama():
    config = transformers.LlamaConfig(vocab_size=32, num_key_value_heads=2, tie_word_embeddings=True, **tiny.SMALL)
    return trained(transformers.LlamaForCausalLM(config))


@pytest.mark.parametrize("places", ["weight", "embedding", "head"])
@pytest.mark.parametrize("saved_name", ["model.embed_tokens.weight", "lm_head.weight"])
def test_a_tied_model_on_disk_computes_the_same(tmp_path, places, saved_name):
    eager = tied_llama()
    state = {
        k: v for k, v in eager.state_dict().items() if k == saved_name or ("embed_" not in k and "lm_head" not in k)
    }
    save(state, tmp_path, eager.config)
    device_map = dict.fromkeys(["lm_head", *(f"model.{name}" for name in eager.model._modules)], "cpu")
    if places == "weight":
        del device_map["model.norm"]
    device_map[{"weight": "model.norm.weight", "embedding": "model.embed_tokens", "head": "lm_head"}[places]] = "disk"
    model = type(eager).from_pretrained(tmp_path, device_map=device_map, offload_folder=tmp_path / "offload")
    ids = torch.tensor([[1, 2, 3]])
    assert torch.allclose(model(ids).logits, eager(ids).logits, atol=1e-6)


@pytest.mark.parametrize("differs", [False, True])
@pytest.mark.parametrize("shards", [1, 3])
@pytest.mark.parametrize("memory", ["default", "cast", "low", "lm_head", "model.embed_tokens"])
def test_a_tied_head_that_was_saved_with_values_of_its_own_keeps_them(tmp_path, differs, shards, memory):
    eager = tied_llama()
    if differs:
        eager.lm_head.weight = nn.Parameter(eager.lm_head.weight * 2)
    save(eager.state_dict(), tmp_path, eager.config, shards=shards)
    options = {"default": {}, "cast": {"torch_dtype": torch.float64}, "low": {"low_cpu_mem_usage": True}}.get(memory)
    if options is None:
        places = dict.fromkeys(["lm_head", *(f"model.{name}" for name in eager.model._modules)], "cpu")
        options = {"device_map": {**places, memory: "disk"}, "offload_folder": tmp_path / "offload"}
    model = type(eager).from_pretrained(tmp_path, **options)
    ids = torch.tensor([[1, 2, 3]])
    assert torch.allclose(model(ids).logits.float(), eager(ids).logits, atol=1e-5)
    if "device_map" not in options:
        assert (model.lm_head.weight is model.model.embed_tokens.weight) != differs


@BOTH_LOADERS
def test_a_tie_that_was_saved_twice_holds_when_it_is_resized(tmp_path, low_memory):
    eager = tied_llama()
    save(eager.state_dict(), tmp_path, eager.config)
    options = {"vocab_size": 40, "ignore_mismatched_sizes": True, "low_cpu_mem_usage": low_memory}
    model = type(eager).from_pretrained(tmp_path, **options)
    assert model.lm_head.weight is model.model.embed_tokens.weight
    assert 0 < model.lm_head.weight.abs().max() < 0.2


@pytest.mark.skipif(not within(transformers.__version__, "<5"), reason="version 5 keeps both, whatever it is asked")
def test_a_caller_who_asks_for_a_tie_gets_it_and_others_get_a_warning(tmp_path, caplog):
    eager = tied_llama()
    save({**eager.state_dict(), "lm_head.weight": torch.ones(32, 16)}, tmp_path, eager.config)
    model = type(eager).from_pretrained(tmp_path, tie_word_embeddings=True)
    assert model.lm_head.weight is model.model.embed_tokens.weight
    assert "kept apart" not in caplog.text
    type(eager).from_pretrained(tmp_path)
    assert "lm_head.weight: kept apart" in caplog.text


def test_asking_for_an_empty_model_is_no_fault(tmp_path, stock):
    eager = tiny.clip_text()
    eager.save_pretrained(tmp_path)
    try:
        with stock():
            type(eager).from_pretrained(tmp_path, device_map="meta")
    except (ValueError, RuntimeError, TypeError, OSError):
        pytest.skip("this transformers cannot load onto the meta device")
    model = type(eager).from_pretrained(tmp_path, device_map="meta")
    assert all(parameter.is_meta for parameter in model.parameters())


@pytest.mark.skipif(not within(transformers.__version__, "<4.50"), reason="later versions refuse a meta context")
@pytest.mark.filterwarnings("ignore:.*copying from a non-meta")
def test_from_pretrained_inside_a_meta_context_then_to_empty(tmp_path):
    eager = tiny.clip()
    eager.save_pretrained(tmp_path)
    with torch.device("meta"):
        model = type(eager).from_pretrained(tmp_path)
    assert model.logit_scale.is_meta or not within(transformers.__version__, "<4.42")
    model.to_empty(device="cpu").load_state_dict(eager.state_dict(), assign=True)
    require_same(model, eager)


@pytest.mark.skipif(transformers.__version__ != "4.49.0", reason="the faults are injected into this release's loader")
def test_the_development_build_that_splits_every_key(tmp_path, monkeypatch, stock):
    """A stand-in: that build's source is not to be had, so its signature and both its faults are put on 4.49.0."""
    real = transformers.modeling_utils._load_state_dict_into_meta_model

    def loader(model, state_dict, start_prefix, expected_keys, shard_file=None, **options):
        for key in state_dict:
            _module, _name = key.rsplit(".", 1)
        kept = {key: value for key, value in state_dict.items() if "position_embedding" not in key}
        return real(model, kept, start_prefix, expected_keys, **options)

    eager = odd(OddClip, {"scale": "buffer"}, torch.float32)
    eager.save_pretrained(tmp_path)
    with stock():
        monkeypatch.setattr(transformers.modeling_utils, "_load_state_dict_into_meta_model", loader)
        with pytest.raises(ValueError, match="not enough values to unpack"):
            OddClip.from_pretrained(tmp_path, low_cpu_mem_usage=True)
    assert loadguard.status()["dotless-loader"] == "active"
    require_same(OddClip.from_pretrained(tmp_path, low_cpu_mem_usage=True), eager)
    loadguard.uninstall()


@pytest.mark.skipif(not within(transformers.__version__, ">=5.8"), reason="older loaders read no extra state")
def test_extra_state_follows_the_base_models_prefix(tmp_path):
    class Scaled(nn.Linear):
        scale = 1.0

        def get_extra_state(self):
            return torch.tensor([self.scale])

        def set_extra_state(self, state):
            self.scale = float(state)

    class Core(Base):
        def __init__(self, config):
            super().__init__(config)
            self.proj = Scaled(2, 2)
            self.post_init()

    class WithHead(Base):
        def __init__(self, config):
            super().__init__(config)
            self.core = Core(config)
            self.post_init()

    eager = WithHead(Base.config_class())
    eager.core.proj.scale = 5.0
    eager.save_pretrained(tmp_path / "head")
    eager.core.save_pretrained(tmp_path / "core")
    assert Core.from_pretrained(tmp_path / "head").proj.scale == 5
    assert WithHead.from_pretrained(tmp_path / "core").core.proj.scale == 5


def test_a_layers_own_load_state_dict_is_called_as_often_as_stock_calls_it(tmp_path, stock):
    calls = []

    class Gate(nn.LayerNorm):
        def load_state_dict(self, *args, **kwargs):
            calls.append(1)
            return super().load_state_dict(*args, **kwargs)

    class Model(Base):
        def __init__(self, config):
            super().__init__(config)
            self.gate = Gate(2)
            self.post_init()

    tiny.saved(Model, tmp_path)
    with stock():
        Model.from_pretrained(tmp_path)
    expected = 2 * len(calls)
    Model.from_pretrained(tmp_path)
    assert len(calls) == expected


@BOTH_LOADERS
def test_integers_that_come_from_a_skipped_initialiser_are_the_constructors(tmp_path, low_memory):
    class Counting(Base):
        def __init__(self, config):
            super().__init__(config)
            self.proj = nn.Linear(2, 2)
            self.register_buffer("counts", nn.init.uniform_(torch.empty(4), 3.1, 3.9).long(), persistent=False)
            self.post_init()

    eager = tiny.saved(Counting, tmp_path)
    require_same(Counting.from_pretrained(tmp_path, low_cpu_mem_usage=low_memory), eager)


@pytest.mark.skipif(not within(transformers.__version__, ">=5.20"), reason="no such checkpoints yet")
@pytest.mark.filterwarnings("ignore:torch.distributed")
def test_a_distributed_checkpoint_gives_the_eager_model(tmp_path):
    import torch.distributed.checkpoint as dcp

    class Model(Growing):
        def __init__(self, config):
            super().__init__(config)
            self.register_buffer("steps", torch.arange(4.0) / 3, persistent=False)

        def _init_weights(self, module):
            if module is self and hasattr(self, "steps"):
                self.query.data.zero_()

    eager = trained(Model(Base.config_class()))
    eager.config.save_pretrained(tmp_path)
    dcp.save(eager.state_dict(), storage_writer=dcp.HuggingFaceStorageWriter(str(tmp_path), save_distributed=True))
    require_same(Model.from_pretrained(tmp_path), eager)


def test_the_manuals_first_recipe_loads_a_tied_model_that_save_pretrained_wrote(tmp_path):
    from safetensors.torch import load_file

    eager = tied_llama()
    eager.save_pretrained(tmp_path)
    with torch.device("meta"):
        model = type(eager)(eager.config)
    model.load_state_dict(load_file(tmp_path / "model.safetensors"), assign=True)
    require_same(model, eager)
