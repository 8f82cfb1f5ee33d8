"""A model that was built on meta gets its constructor's initialisation."""

import copy
import gc
import logging
import weakref

import pytest

import loadguard

torch = pytest.importorskip("torch")
nn = torch.nn

from loadguard.reproductions import tiny  # noqa: E402
from loadguard.reproductions.tiny import on_meta, require_same  # noqa: E402

pytestmark = pytest.mark.usefixtures("guarded")


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.codes = nn.Embedding(400, 16, padding_idx=3)
        self.block, self.twin = nn.Linear(16, 200), nn.Linear(16, 200)
        self.head, self.out = nn.Linear(200, 4), nn.Linear(16, 400, bias=False)
        self.norm = nn.BatchNorm1d(200)
        self.nothing = nn.Parameter(torch.empty(0))
        nn.init.zeros_(self.head.weight)
        nn.init.trunc_normal_(self.block.weight, std=2, a=-3, b=3)
        self.block.weight.data.mul_(0.5)
        self.out.weight = self.codes.weight
        self.register_buffer("average", self.codes.weight.detach().clone())
        self.register_buffer("lengths", self.block.weight.detach().norm(dim=1), persistent=False)
        self.first_row = self.twin.weight.detach()[0]

    def forward(self, ids):
        return self.head(self.norm(self.block(self.codes(ids))))


def fresh(build=Net, seed=0):
    return loadguard.materialize(on_meta(build), "cpu", seed)


def require_initialised(model):
    assert not model.head.weight.any()
    assert not model.codes.weight[3].any()
    assert model.norm.running_var.eq(1).all()
    assert model.out.weight is model.codes.weight
    assert torch.equal(model.average, model.codes.weight)
    assert torch.equal(model.lengths, model.block.weight.norm(dim=1))
    assert model.first_row.data_ptr() == model.twin.weight.data_ptr()
    assert model.codes.weight.std().item() == pytest.approx(1, abs=0.05)
    assert 1.45 < model.block.weight.abs().max() <= 1.5
    assert not torch.equal(model.block.bias, model.twin.bias)
    assert loadguard.audit(model, deep=True).ok


def test_it_has_what_the_constructor_does_and_nothing_of_ours(caplog):
    state, model = torch.get_rng_state(), fresh()
    require_initialised(model)
    assert torch.equal(torch.get_rng_state(), state)
    assert not any(module._forward_pre_hooks for module in model.modules())
    assert all(weight.requires_grad and weight.is_leaf for weight in model.parameters())
    assert not [record for record in caplog.records if record.levelno >= logging.WARNING]


def test_the_seed_alone_decides():
    model = fresh()
    torch.manual_seed(5)
    require_same(fresh(), model)
    assert not torch.equal(fresh(seed=1).codes.weight, model.codes.weight)


def test_with_no_seed_it_follows_the_global_one_and_does_not_repeat_itself():
    first, second = fresh(seed=None), fresh(seed=None)
    torch.manual_seed(0)
    require_same(fresh(seed=None), first)
    assert not torch.equal(first.codes.weight, second.codes.weight)


def test_threads_change_nothing():
    def build():
        return nn.Sequential(Net(), *(nn.Linear(600, 600) for _ in range(4)))

    threads, alone = torch.get_num_threads(), fresh(build)
    torch.set_num_threads(3)
    try:
        require_same(fresh(build), alone)
    finally:
        torch.set_num_threads(threads)


def test_copies_of_a_meta_model_are_equal_unless_they_get_other_seeds():
    model = on_meta(Net)
    average, rival = copy.deepcopy(model), copy.deepcopy(model)
    loadguard.materialize(model, "cpu")
    assert torch.equal(loadguard.materialize(average, "cpu").codes.weight, model.codes.weight)
    assert not torch.equal(loadguard.materialize(rival, "cpu", seed=1).codes.weight, model.codes.weight)


def test_parts_agree_when_they_are_filled_one_by_one():
    model = on_meta(Net)
    loadguard.materialize(model.block, "cpu")
    require_initialised(loadguard.materialize(model, "cpu"))


def test_what_the_constructor_seeds_is_what_an_eager_build_has():
    def build():
        generator, layers = torch.Generator().manual_seed(3), [nn.Linear(4, 4, bias=False) for _ in range(3)]
        for layer in layers:
            nn.init.normal_(layer.weight, generator=generator)
        return nn.Sequential(*layers)

    require_same(fresh(build), build())


@pytest.mark.parametrize("start", ["assign", "copy", "to_empty"])
def test_what_was_loaded_stays_and_a_new_head_is_initialised(start):
    eager, model = tiny.trained(Net()), on_meta(Net)
    state = {key: value for key, value in eager.state_dict().items() if not key.startswith("head.")}
    if start == "to_empty":
        model.to_empty(device="cpu")
    model.load_state_dict(state, strict=False, assign=start == "assign")
    loadguard.materialize(model, "cpu", seed=0)
    assert all(torch.equal(model.state_dict()[key], value) for key, value in state.items())
    require_same(model.head, fresh().head)


@pytest.mark.parametrize(
    "change",
    [
        lambda model: model.bfloat16(),
        lambda model: model.to("meta", torch.bfloat16),
        lambda model: model.to_empty(device="meta").bfloat16(),
        lambda model: model.to_empty(device="cpu").bfloat16(),
    ],
)
def test_a_cast_or_to_empty_may_come_first(change):
    model = loadguard.materialize(change(on_meta(Net)), "cpu", seed=0)
    expected = fresh().bfloat16().state_dict()
    assert all(torch.equal(value, expected[key]) for key, value in model.state_dict().items())


def test_it_works_inside_the_meta_context_and_under_another_mode():
    class PassesOn(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            return func(*args, **(kwargs or {}))

    with torch.device("meta"), PassesOn():
        model = loadguard.materialize(Net(), "cpu", seed=0)
    require_same(model, fresh())


def test_init_empty_weights_will_do():
    accelerate = pytest.importorskip("accelerate")
    with accelerate.init_empty_weights():
        model = nn.Sequential(nn.Linear(400, 400), nn.LayerNorm(4))
    require_same(
        loadguard.materialize(model, "cpu", seed=0), fresh(lambda: nn.Sequential(nn.Linear(400, 400), nn.LayerNorm(4)))
    )


class Uninitialised(nn.Linear):
    def __init__(self):
        super().__init__(2, 2)
        self.weight = nn.Parameter(torch.empty(2, 2))


class AsksIsMeta(nn.Linear):
    def __init__(self):
        super().__init__(2, 2)
        if not self.weight.is_meta:
            nn.init.zeros_(self.weight)


class AsksForTheDevice(nn.Linear):
    def __init__(self):
        super().__init__(2, 2)
        if self.weight.device.type != "meta":
            nn.init.zeros_(self.weight)


def written_later(write):
    layer = on_meta(lambda: nn.Linear(2, 2))
    write(layer.weight)
    return layer


@pytest.mark.parametrize(
    ("build", "cause"),
    [
        (lambda: on_meta(Uninitialised), "left uninitialised by its constructor"),
        (lambda: on_meta(AsksIsMeta), "acts differently on the meta device"),
        (lambda: on_meta(AsksForTheDevice), "acts differently on the meta device"),
        (lambda: written_later(nn.init.zeros_), "nothing was recorded"),
        (lambda: written_later(lambda weight: weight.data.zero_()), "nothing was recorded"),
        (lambda: nn.Linear(2, 2).to("meta"), "nothing was recorded"),
    ],
)
def test_an_unknown_initialisation_is_refused_before_anything_changes(build, cause):
    model = build()
    with pytest.raises(loadguard.LoadError, match=f"weight.*{cause}"):
        loadguard.materialize(model, "cpu")
    assert model.bias.is_meta


def test_an_allowed_tensor_gets_memory_for_the_callers_own_initialiser():
    with loadguard.allow("weight"):
        model = fresh(Uninitialised)
    nn.init.eye_(model.weight)
    assert torch.equal(model(torch.ones(2)), 1 + model.bias)


def test_bad_arguments():
    with pytest.raises(ValueError, match="real device"):
        loadguard.materialize(on_meta(), "meta")
    with pytest.raises(TypeError, match="Module, got dict"):
        loadguard.materialize({}, "cpu")
    with pytest.raises(TypeError, match="integer"):
        fresh(seed=0.5)


def test_a_whole_model_is_left_alone():
    model = Net()
    before = copy.deepcopy(model.state_dict())
    assert all(
        torch.equal(value, before[key]) for key, value in loadguard.materialize(model, "cpu").state_dict().items()
    )


class OldStyle(nn.Linear):
    def __init__(self):
        super().__init__(48, 48)
        self.weight = nn.Parameter(torch.Tensor(48, 48))  # real, whatever the context
        self.scale = nn.Parameter(torch.Tensor([0.5]))


def gpt2():
    transformers = pytest.importorskip("transformers")

    class Tagger(transformers.GPT2LMHeadModel):
        def __init__(self):
            super().__init__(transformers.GPT2Config(n_layer=2, n_embd=48, n_positions=8, vocab_size=99))
            self.tags, self.gate = nn.Linear(48, 48), nn.Linear(48, 48)
            self.old = OldStyle()
            self.post_init()
            nn.init.ones_(self.gate.bias)

    return Tagger()


def clip():
    return pytest.importorskip("transformers").CLIPModel(tiny.clip_config())


def roberta():
    """Before version 5 its head asks whether it is on meta, to choose which side of a tie to keep."""
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 48, "intermediate_size": 48, "num_hidden_layers": 1, "vocab_size": 99}
    return transformers.RobertaForMaskedLM(transformers.RobertaConfig(**sizes))


def unet():
    sizes = {"block_out_channels": (8, 8), "norm_num_groups": 2, "layers_per_block": 1, "attention_head_dim": 4}
    blocks = {"down_block_types": ["DownBlock2D"] * 2, "up_block_types": ["UpBlock2D"] * 2}
    return pytest.importorskip("diffusers").UNet2DModel(**sizes, **blocks)


@pytest.mark.parametrize("build", [gpt2, clip, roberta, unet])
def test_a_librarys_model_is_as_its_eager_builds(build, stock):
    from benchmarks.sweep.initialised import differences

    with stock():
        eager = build(), build()
    assert not differences(fresh(build), *eager)


def test_a_librarys_model_is_freed_with_its_last_reference():
    fresh(clip)  # its imports leave cycles of their own
    gc.disable()
    try:
        layer = weakref.ref(fresh(clip).text_projection)
        assert layer() is None
    finally:
        gc.enable()


def test_a_model_that_from_pretrained_left_on_meta_is_refused(tmp_path):
    accelerate = pytest.importorskip("accelerate")
    (eager := clip()).save_pretrained(tmp_path)
    with accelerate.init_empty_weights():
        options = {"use_kernels": False} if hasattr(eager, "set_use_kernels") else {}  # there are none for meta
        model = type(eager).from_pretrained(tmp_path, **options)
    with pytest.raises(loadguard.LoadError, match=r"token_embedding\.weight"):
        loadguard.materialize(model, "cpu")
