"""to_empty, load_state_dict, accelerate's loaders and the first forward."""

import collections
import copy
import types

import pytest

import loadguard
from loadguard import LoadError

torch = pytest.importorskip("torch")
nn = torch.nn

from loadguard.reproductions.tiny import Net, on_meta, require_same, trained, write  # noqa: E402

pytestmark = pytest.mark.usefixtures("guarded")
IDS = torch.tensor([1, 2])
Pair = collections.namedtuple("Pair", "low high")


class Rich(Net):
    def __init__(self):
        super().__init__()
        self.norm = nn.BatchNorm1d(4)
        self.rnn = nn.GRU(4, 4)
        self.other = nn.Module()
        self.other.register_buffer("steps", self.steps, persistent=False)
        self.register_buffer("real", torch.LongTensor([3, 1]), persistent=False)
        self.register_buffer("ones", torch.ones_like(self.embed.weight) * 3, persistent=False)
        self.nested = {"pair": Pair(torch.zeros(2), [torch.ones(2)])}
        self.helper = types.SimpleNamespace(table=torch.arange(3))
        self.first_row = self.embed.weight.data[1]
        self.decayed = [self.embed.weight]


def with_empty_weights(build, **options):
    with pytest.importorskip("accelerate").init_empty_weights(**options):
        return build()


BUILDS = {
    "meta": on_meta,
    "empty weights": with_empty_weights,
    "empty weights and buffers": lambda build: with_empty_weights(build, include_buffers=True),
    "deepcopy": lambda build: copy.deepcopy(on_meta(build)),
}


def dispatched(model, state, folder, **options):
    write(state, folder / "model.safetensors")
    pytest.importorskip("accelerate").load_checkpoint_and_dispatch(model, str(folder / "model.safetensors"), **options)


LOADS = {
    "assign": lambda model, state, _: model.load_state_dict(state, strict=False, assign=True),
    "copy": lambda model, state, _: model.load_state_dict(state, strict=False),
    "to_empty": lambda model, state, _: model.to_empty(device="cpu").load_state_dict(state, strict=False),
    "to_empty and assign": lambda model, state, _: model.to_empty(device="cpu").load_state_dict(state, False, True),
    "dispatch": lambda *args: dispatched(*args, device_map={"": "cpu"}),
    "no device map": dispatched,
}


@pytest.mark.parametrize("lacking", [None, "embed.weight", "head.weight"])
@pytest.mark.parametrize("load", LOADS)
@pytest.mark.parametrize("build", BUILDS)
def test_every_path_gives_the_eager_model(build, load, lacking, tmp_path):
    eager = trained(Rich())
    model = BUILDS[build](Rich)
    LOADS[load](model, {key: value.clone() for key, value in eager.state_dict().items() if key != lacking}, tmp_path)
    if build == "deepcopy":  # torch copies a parameter apart from its views
        del model.first_row, eager.first_row
    require_same(model, eager)
    assert torch.equal(model.helper.table, eager.helper.table)
    assert type(model.nested["pair"]) is Pair
    assert not any(module._forward_pre_hooks for module in model.modules())


@pytest.mark.parametrize("empty", [lambda m: m, lambda m: m.to("meta"), lambda m: m.to_empty(device="meta")])
def test_real_buffers_and_ties_survive_being_emptied(empty):
    eager = trained(Net())
    model = empty(Net()).to_empty(device="cpu")
    model.load_state_dict(eager.state_dict())
    require_same(model, eager)


def test_a_copying_load_keeps_parameter_objects_and_dtypes_and_shares_nothing():
    model = on_meta(lambda: nn.Linear(2, 2).requires_grad_(False))
    weight, state = model.weight, nn.Linear(2, 2).double().state_dict()
    model.load_state_dict(state)
    assert model.weight is weight
    assert not weight.requires_grad
    assert torch.equal(weight, state["weight"].float())


def test_tied_names_with_different_saved_values_keep_them():
    model, state = on_meta(), {"embed.weight": torch.zeros(6, 4), "head.weight": torch.ones(6, 4)}
    model.load_state_dict(state, assign=True)
    assert (model.embed.weight.sum(), model.head.weight.sum()) == (0, 24)


def test_tied_names_that_both_hold_nan_are_still_one():
    model, weight = on_meta(), torch.full((6, 4), torch.nan)
    model.load_state_dict({"embed.weight": weight, "head.weight": weight.clone()}, assign=True)
    assert model.head.weight is model.embed.weight


@pytest.mark.parametrize("on_disk", ["embed", "head"])
@pytest.mark.parametrize("factor", [1, 2])
def test_a_tie_that_is_half_on_disk_computes_with_the_saved_values(tmp_path, on_disk, factor):
    eager, model = trained(Net()), on_meta()
    eager.head.weight = nn.Parameter(eager.embed.weight * factor)
    places = {"embed": "cpu", "head": "cpu", "steps": "cpu", on_disk: "disk"}
    dispatched(model, eager.state_dict(), tmp_path, device_map=places, offload_folder=tmp_path / "offload")
    for _ in range(2):
        assert torch.allclose(model(IDS), eager(IDS))


def two_layers():
    return nn.Sequential(Net(), nn.Linear(6, 2))


@pytest.mark.parametrize("load", ["assign", "copy", "to_empty"])
def test_shards_raise_only_if_one_is_still_missing_at_the_first_forward(load):
    eager, model = trained(two_layers()), on_meta(two_layers)
    LOADS[load](model, eager[0].state_dict(prefix="0."), None)
    for _ in range(2):
        with pytest.raises(LoadError, match=r"Sequential: 1\.weight, 1\.bias") as caught:
            model(IDS)
    assert len(caught.value.findings) == 2
    model[0](IDS)
    model[1].load_state_dict(eager[1].state_dict())
    assert torch.equal(model(IDS), eager(IDS))
    assert not any(module._forward_pre_hooks for module in model.modules())


@pytest.mark.parametrize("change", [lambda m: m, copy.deepcopy, lambda m: m.bfloat16()])
@pytest.mark.parametrize("to_empty", [False, True])
def test_a_model_that_was_never_loaded_raises_by_name(to_empty, change):
    model = on_meta(two_layers)
    model = change(model.to_empty(device="cpu") if to_empty else model)
    with pytest.raises(LoadError, match=r"0\.embed\.weight"):
        model(IDS)


@pytest.mark.skipif(torch.__version__ < "2.13", reason="the guard cannot run while older versions compile")
def test_a_compiled_model_that_was_never_filled_raises():
    torch.compiler.reset()
    with pytest.raises(RuntimeError, match=r"(embed|head)\.weight"):
        torch.compile(on_meta().to_empty(device="cpu"), backend="eager")(IDS)


def test_filling_only_a_row_is_not_filling():
    model = on_meta().to_empty(device="cpu")
    model.embed.weight.data[0].zero_()
    with pytest.raises(LoadError, match="uninitialised"):
        model(IDS)


@pytest.mark.parametrize(
    "fill",
    [nn.init.zeros_, lambda p: p.data.normal_(), lambda p: p.detach().numpy().fill(1)],
    ids=["init", "data", "numpy"],
)
def test_the_users_own_initialisation_is_no_fault(fill):
    model = on_meta().to_empty(device="cpu")
    fill(model.embed.weight)
    assert model(IDS).isfinite().all()
    assert not any(module._forward_pre_hooks for module in model.modules())


def test_counting_shapes_and_flops_is_no_fault():
    from torch.utils.flop_counter import FlopCounterMode

    model = on_meta(two_layers)
    with FlopCounterMode(display=False) as counter:
        assert model(IDS.to("meta")).shape == (2, 2)
    assert counter.get_total_flops() > 0
    assert model[0].steps.is_meta


def test_shape_passes_through_other_methods_and_inside_constructors_are_no_fault():
    class Probing(nn.Module):
        def __init__(self):
            super().__init__()
            self.positions = nn.Embedding(4, 2)
            self.width = self.positions(torch.arange(4)).shape[1]

        def encode(self, x):
            return x + self.positions(torch.arange(4))

    assert with_empty_weights(Probing).encode(torch.empty(4, 2, device="meta")).shape == (4, 2)


@pytest.mark.parametrize("build", [on_meta, with_empty_weights])
def test_a_constructors_trial_pass_in_training_mode_draws_no_weight(build):
    class Probing(nn.Sequential):
        def __init__(self):
            super().__init__(
                nn.Conv1d(3, 2000, 1), nn.BatchNorm1d(2000), nn.Conv1d(2000, 2000, 1), nn.BatchNorm1d(2000)
            )
            self.shape = self(torch.zeros(2, 3, 5)).shape

    state = torch.get_rng_state()
    assert build(Probing).shape == (2, 2000, 5)
    assert torch.equal(torch.get_rng_state(), state)


def test_scripted_and_lazy_modules_load_as_before():
    eager = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2)).eval()
    scripted = (
        [torch.jit.script(nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2)))] if hasattr(torch.jit, "script") else []
    )
    for model in (*scripted, nn.Sequential(nn.LazyLinear(2), nn.LazyBatchNorm1d())):
        model.float().load_state_dict(eager.state_dict())
        assert torch.equal(model.eval()(torch.ones(1, 2)), eager(torch.ones(1, 2)))
        assert loadguard.audit(model, deep=True).ok


def test_functional_calls_and_hooks_that_fetch_weights_are_no_fault():
    eager, layer = nn.Linear(2, 2), on_meta(lambda: nn.Linear(2, 2))
    x = torch.ones(2)
    assert torch.equal(torch.func.functional_call(layer, dict(eager.named_parameters()), x), eager(x))
    layer = on_meta(lambda: nn.Linear(2, 2))
    layer.register_forward_pre_hook(lambda module, _: module._parameters.update(eager._parameters))
    assert torch.equal(layer(x), eager(x))


def test_buffers_are_restored_at_the_first_forward_after_a_load_by_hand():
    eager, model = trained(Net()), on_meta()
    model.embed.weight = model.head.weight = eager.embed.weight
    assert torch.equal(model(IDS), eager(IDS))


def test_a_tie_survives_a_load_of_one_of_its_modules():
    eager, model = trained(Net()), on_meta()
    model.embed.load_state_dict(eager.embed.state_dict(), assign=True)
    model(IDS)
    require_same(model, eager)


def test_a_tie_survives_to_empty_module_by_module():
    eager, model = trained(Net()), on_meta()
    for module in model.modules():
        module.to_empty(device="cpu", recurse=False)
    model.load_state_dict(eager.state_dict())
    require_same(model, eager)


def test_a_model_that_was_loaded_by_hand_moves_or_names_what_it_lacks():
    eager, model = trained(two_layers()), on_meta(two_layers)
    with pytest.raises(NotImplementedError, match="to_empty") as caught:
        model.to("cpu")
    assert not isinstance(caught.value, LoadError)
    model[0].embed.weight = eager[0].embed.weight
    with pytest.raises(NotImplementedError, match=r"Cannot copy out of meta tensor in Sequential: 1\.weight, 1\.bias"):
        model.to("cpu")
    model[1] = eager[1]
    require_same(model.to("cpu"), eager)


def test_a_state_dict_of_meta_tensors_is_no_load():
    layer = nn.Linear(2, 2)
    layer.load_state_dict(on_meta(lambda: nn.Linear(2, 2)).state_dict(), assign=True)
    with pytest.raises(LoadError, match="weight, bias"):
        layer(torch.ones(2))


class Explicit(nn.Module):
    def __init__(self, device):
        super().__init__()
        self.proj = nn.Linear(2, 2, device=device)
        self.register_buffer("steps", torch.arange(2.0, device=device), persistent=False)

    def forward(self, x):
        return self.proj(x) * self.steps


class WithHook(Explicit):
    def init_non_persistent_buffers(self):
        self.steps.copy_(torch.arange(2.0))


@pytest.mark.parametrize("load", ["assign", "to_empty"])
def test_an_explicit_meta_device_needs_the_modules_hook_or_is_refused(load):
    eager, hooked, bare = Explicit("cpu"), WithHook("meta"), Explicit("meta")
    for model in (hooked, bare):
        LOADS[load](model, eager.state_dict(), None)
    require_same(hooked, eager)
    with pytest.raises(LoadError, match=r"steps: .*nothing was recorded"):
        bare(torch.ones(2))
    require_same(loadguard.restore(bare, lambda: Explicit("meta")), eager)


@pytest.mark.parametrize("normalise", [nn.utils.weight_norm, nn.utils.spectral_norm])
@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_a_weight_that_a_hook_recomputes_is_no_hole(normalise, caplog):
    eager, model = normalise(nn.Linear(3, 3)).eval(), on_meta(lambda: normalise(nn.Linear(3, 3))).eval()
    model.load_state_dict(eager.state_dict(), assign=True)
    assert torch.equal(model(torch.ones(3)), eager(torch.ones(3)))
    assert not caplog.records


def test_an_offloaded_model_runs_and_refuses_a_load_that_would_be_lost():
    accelerate = pytest.importorskip("accelerate")

    def build():
        return nn.TransformerEncoderLayer(4, 2, 4, dropout=0)

    eager = trained(build())
    model = accelerate.cpu_offload(copy.deepcopy(eager), "cpu")
    assert torch.allclose(model(torch.ones(2, 4)), eager(torch.ones(2, 4)))
    assert loadguard.audit(model).ok
    with pytest.raises(LoadError, match="offloaded"):
        model.load_state_dict(build().state_dict())


@pytest.mark.parametrize("strict", [True, False])
def test_wrapper_segments_are_dropped_or_added_where_that_is_unambiguous(strict, caplog):
    eager, model = trained(two_layers()), on_meta(two_layers)
    model.load_state_dict({f"module.{k[:2]}_orig_mod.{k[2:]}": v for k, v in eager.state_dict().items()}, strict)
    require_same(model, eager)
    assert "renamed" in caplog.text
    wrapped = nn.DataParallel(two_layers())
    wrapped.load_state_dict(eager.state_dict(), strict)
    require_same(wrapped.module, eager)


def test_ambiguous_and_foreign_keys_get_torchs_own_answer():
    layer, weight = nn.Linear(1, 1, bias=False), torch.ones(1, 1)
    assert layer.load_state_dict({"module.weight": weight, "_orig_mod.weight": weight}, False).missing_keys == [
        "weight"
    ]
    with pytest.raises(RuntimeError, match=r'Unexpected key.*"encoder\.weight"'):
        layer.load_state_dict({"encoder.weight": weight})


def test_dispatch_takes_offloaded_weights_from_its_state_dict():
    accelerate = pytest.importorskip("accelerate")
    eager = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))
    model = nn.Sequential(eager[0], with_empty_weights(lambda: nn.Linear(2, 2)))
    # accelerate compares with the string "cpu", so the first device takes the branch of a GPU.
    accelerate.dispatch_model(
        model, {"0": torch.device("cpu"), "1": "cpu"}, state_dict=eager[1].state_dict(prefix="1.")
    )
    assert torch.equal(model(torch.ones(2)), eager(torch.ones(2)))


def test_a_number_in_a_device_map_is_left_to_torch(monkeypatch):
    """A stand-in for XPU and NPU: torch knows which accelerator a bare number means."""
    from loadguard.core.model import fill, slots

    (slot,) = slots.slots(on_meta(lambda: nn.Linear(2, 2, bias=False)))
    monkeypatch.setattr(fill, "torch", types.SimpleNamespace(device=lambda place: place))
    assert fill.device_finder([], {"": 1})(slot) == 1
