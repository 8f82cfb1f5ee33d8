"""Model classes written for transformers 4 load to the same tensors on every version."""

import json
import shutil
from pathlib import Path

import pytest

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")
nn = torch.nn

from safetensors.torch import load_file  # noqa: E402

from loadguard.reproductions import tiny  # noqa: E402
from loadguard.reproductions.tiny import require_same, trained, write  # noqa: E402

pytestmark = pytest.mark.usefixtures("guarded")
Base = tiny.custom_base()
IS_5 = not transformers.__version__.startswith("4.")
SAVED_BY_4 = Path(__file__).parent / "saved_by_4.57.6"

OVERWRITES = {
    "data": lambda m: m.out.weight.data.mul_(0.5),
    "view": lambda m: m.out.weight[0].zero_(),
    "item": lambda m: m.decay.data.__setitem__(1, 3.0),
    "out": lambda m: torch.ones(4, out=m.decay.data),
    "set data": lambda m: setattr(m.decay, "data", torch.ones(4)),
    "rebind": lambda m: setattr(m, "decay", nn.Parameter(torch.ones(4))),
    "init on data": lambda m: nn.init.orthogonal_(m.out.weight.data),
    "reset": lambda m: m.out.reset_parameters(),
    "buffer": lambda m: m.count.data.zero_(),
}


@pytest.mark.parametrize("overwrite", OVERWRITES)
def test_init_weights_leaves_loaded_tensors_alone(tmp_path, overwrite):
    if overwrite == "set data" and not IS_5:
        pytest.skip("transformers 4 initialises before it loads, and this fails loudly on meta")

    class Model(Base):
        def __init__(self, config):
            super().__init__(config)
            self.decay = nn.Parameter(torch.zeros(4))
            self.out = nn.Linear(4, 4)
            self.register_buffer("count", torch.zeros(1))
            self.register_buffer("steps", torch.arange(4.0), persistent=False)
            self.post_init()

        def _init_weights(self, module):
            if module is self:
                with torch.no_grad():
                    OVERWRITES[overwrite](self)

    eager = trained(Model(Base.config_class()))
    eager.count += 7
    eager.save_pretrained(tmp_path)
    require_same(Model.from_pretrained(tmp_path), eager)


class Untied(Base):
    finish = "post_init"

    def __init__(self, config):
        super().__init__(config)
        self.emb = nn.Embedding(10, 4)
        self.head = nn.Linear(4, 10, bias=False)
        if self.finish:
            getattr(self, self.finish)()

    def get_input_embeddings(self):
        return self.emb

    def get_output_embeddings(self):
        return self.head


class Listed(Untied):
    _tied_weights_keys = ["head.weight"]  # noqa: RUF012


class Mapped(Untied):
    _tied_weights_keys = {"head.weight": "emb.weight"}  # noqa: RUF012


class NoPostInit(Listed):
    finish = None


class InitWeights(Listed):
    finish = "init_weights"


class Override(Untied):
    def tie_weights(self):
        self.head.weight = self.emb.weight


class OverrideWithHelper(Listed):
    def tie_weights(self):
        self._tie_or_clone_weights(self.head, self.emb)


class OverrideWithSuper(Listed):
    def tie_weights(self):
        super().tie_weights()


class Hook(Listed):
    def get_output_embeddings(self):
        return None

    def _tie_weights(self):
        self.head.weight = self.emb.weight


TIED = [Listed, Mapped, NoPostInit, InitWeights, Override, OverrideWithHelper, OverrideWithSuper, Hook]


def load(model_class, folder, state, **config):
    Base.config_class(**config).save_pretrained(folder)
    write(state, folder / "model.safetensors")
    return model_class.from_pretrained(folder)


@pytest.mark.parametrize("config", [{}, {"tie_word_embeddings": True}])
@pytest.mark.parametrize("model_class", TIED)
def test_a_declared_tie_fills_the_head_that_the_checkpoint_lacks(tmp_path, model_class, config):
    table = torch.randn(10, 4)
    model = load(model_class, tmp_path, {"emb.weight": table}, **config)
    assert model.head.weight is model.emb.weight
    assert torch.equal(model.emb.weight, table)
    assert "tie_weights" not in vars(model)


@pytest.mark.parametrize("model_class", [Listed, InitWeights, Override, OverrideWithHelper, OverrideWithSuper, Hook])
def test_plain_construction_ties(model_class):
    model = model_class(Base.config_class())
    assert model.head.weight is model.emb.weight


def test_a_listed_tie_survives_saving_and_loading_again(tmp_path):
    eager = tiny.saved(Listed, tmp_path)
    require_same(Listed.from_pretrained(tmp_path), eager)


@pytest.mark.skipif(not IS_5, reason="transformers 4 ties whatever the checkpoint holds")
@pytest.mark.parametrize("model_class", TIED)
def test_a_trained_head_is_never_discarded(tmp_path, model_class):
    state = {"emb.weight": torch.randn(10, 4), "head.weight": torch.randn(10, 4)}
    model = load(model_class, tmp_path, state)
    assert all(torch.equal(model.state_dict()[key], value) for key, value in state.items())


def test_a_config_that_says_no_is_obeyed(tmp_path):
    model = load(Listed, tmp_path, {"emb.weight": torch.randn(10, 4)}, tie_word_embeddings=False)
    assert 0 < model.head.weight.abs().max() < 0.2


@pytest.mark.parametrize("has_backbone", [False, True])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_backbone_is_loaded_inside_a_constructor(tmp_path, has_backbone, dtype):
    config = transformers.GPT2Config(vocab_size=16, n_embd=8, n_layer=1, n_head=2, n_positions=4)
    trained(transformers.GPT2LMHeadModel(config)).save_pretrained(tmp_path / "inner")

    class Model(Base):
        def __init__(self, config):
            super().__init__(config)
            self.backbone = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "inner")
            self.score = nn.Linear(8, 2)
            self.post_init()

        def _init_weights(self, module):
            if module is self:
                self.score.bias.data.zero_()

    eager = Model(Base.config_class())
    trained(eager if has_backbone else eager.score)
    eager.config.save_pretrained(tmp_path)
    write({k: v for k, v in eager.state_dict().items() if has_backbone or "score" in k}, tmp_path / "model.safetensors")
    require_same(Model.from_pretrained(tmp_path, torch_dtype=dtype, low_cpu_mem_usage=True), eager.to(dtype))


@pytest.fixture
def repository(tmp_path, monkeypatch):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    monkeypatch.syspath_prepend(tmp_path / "modules")
    return shutil.copytree(SAVED_BY_4, tmp_path / "old")


def assert_tensors_of_4(model):
    """The expected tensors are every tensor that transformers 4.57.6 held when it saved the model."""
    expected = load_file(SAVED_BY_4 / "expected.safetensors")
    held = tiny.tensors_of(model)
    assert held.keys() == expected.keys()
    assert [name for name in held if not torch.equal(held[name], expected[name])] == []
    assert model.head.weight is model.embed.weight


def test_remote_code_saved_by_version_4_loads_to_the_same_tensors(repository):
    assert json.loads((repository / "config.json").read_text())["transformers_version"] == "4.57.6"
    assert_tensors_of_4(transformers.AutoModel.from_pretrained(repository, trust_remote_code=True))


def test_and_through_sentence_transformers(repository):
    sentence_transformers = pytest.importorskip("sentence_transformers")
    tiny.tokenizer().save_pretrained(repository)
    model = sentence_transformers.SentenceTransformer(str(repository), trust_remote_code=True, device="cpu")
    assert_tensors_of_4(model[0].auto_model)
    assert model.encode("a cat", convert_to_tensor=True).isfinite().all()
