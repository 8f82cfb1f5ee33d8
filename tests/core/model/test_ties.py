"""A tie holds, unless the checkpoint has two values for it."""

import copy
import sys

import pytest

torch = pytest.importorskip("torch")
nn = torch.nn

from loadguard.reproductions.tiny import Net, on_meta, require_same, trained  # noqa: E402

pytestmark = pytest.mark.usefixtures("guarded")


def two_values():
    return {"embed.weight": torch.full((6, 4), 1.0), "head.weight": torch.full((6, 4), 2.0)}


def require_two_values(model):
    assert {key: value.unique().tolist() for key, value in model.state_dict().items()} == {
        "embed.weight": [1],
        "head.weight": [2],
    }


def initialised():
    model = on_meta().to_empty(device="cpu")
    nn.init.normal_(model.embed.weight)
    return model.bfloat16()


def emptied_by_module():
    model = on_meta()
    for module in model.modules():
        module.to_empty(device="cpu", recurse=False)
    return model


STARTS = {
    "meta": on_meta,
    "to_empty": lambda: on_meta().to_empty(device="cpu"),
    "initialised": initialised,
    "by module": emptied_by_module,
}
EACH_START = pytest.mark.parametrize("start", STARTS.values(), ids=STARTS)


@EACH_START
@pytest.mark.parametrize("assign", [False, True])
@pytest.mark.parametrize("pieces", ["whole", "shards", "modules"])
def test_two_saved_values_are_both_kept(start, assign, pieces):
    model = start()
    if pieces == "whole":
        model.load_state_dict(two_values(), assign=assign)
    for key, value in two_values().items() if pieces != "whole" else ():
        if pieces == "shards":
            model.load_state_dict({key: value}, strict=False, assign=assign)
        else:
            model.get_submodule(key.partition(".")[0]).load_state_dict({"weight": value}, assign=assign)
    require_two_values(model)


@EACH_START
@pytest.mark.parametrize("name", ["embed.weight", "head.weight"])
def test_one_name_is_enough_for_a_strict_load_and_for_a_second(start, name):
    model = start()
    for value in (1.0, 2.0):
        assert not model.load_state_dict({name: torch.full((6, 4), value)}).missing_keys
        assert model.head.weight is model.embed.weight
        assert model.head.weight.unique().tolist() == [value]


def test_a_lenient_load_still_lists_the_other_name(tmp_path):
    from safetensors.torch import load_model, save_model

    eager, model = trained(Net()), on_meta().to_empty(device="cpu")
    save_model(eager, tmp_path / "model.safetensors")
    load_model(model, tmp_path / "model.safetensors")  # it objects if torch does not call one name missing
    require_same(model, eager)


def test_an_eager_model_loads_two_values_as_torch_does():
    model = Net()
    model.load_state_dict(two_values())
    assert model.head.weight is model.embed.weight


def test_a_run_that_began_untied_resumes_with_its_optimizer(stock):
    def start():
        with torch.device("meta"):
            model = nn.Sequential(nn.Embedding(6, 4), nn.Linear(4, 6), nn.Linear(6, 1))
            model[1].weight = model[0].weight
        for weight in model.to_empty(device="cpu").parameters():
            nn.init.normal_(weight)
        return model, torch.optim.Adam(model.parameters())

    def step(model, optimizer):
        optimizer.zero_grad()
        model(torch.arange(3)).sum().backward()
        optimizer.step()

    with stock():
        step(*(first := start()))
    resumed = start()
    for new, old in zip(resumed, first, strict=True):
        new.load_state_dict(copy.deepcopy(old.state_dict()))
    step(*first)
    step(*resumed)
    require_same(resumed[0], first[0])


@pytest.mark.filterwarnings("ignore:torch.distributed")
@pytest.mark.parametrize("start", [STARTS["to_empty"], emptied_by_module])
@pytest.mark.parametrize("differ", [False, True])
def test_a_distributed_checkpoint_keeps_what_it_has(tmp_path, start, differ):
    dcp = pytest.importorskip("torch.distributed.checkpoint")
    saved = two_values() if differ else dict.fromkeys(two_values(), torch.ones(6, 4))
    dcp.save({"model": saved}, checkpoint_id=tmp_path)
    dcp.load({"model": (model := start())}, checkpoint_id=tmp_path)
    assert (model.head.weight is model.embed.weight) != differ
    assert all(torch.equal(value, saved[key]) for key, value in model.state_dict().items())


def test_a_load_that_fails_and_is_repeated_keeps_the_tie():
    eager, model = (
        trained(nn.Sequential(Net(), nn.LayerNorm(6))),
        on_meta(lambda: nn.Sequential(Net(), nn.LayerNorm(6))),
    )
    state = {key: value.clone() for key, value in eager.state_dict().items()}
    with pytest.raises(RuntimeError, match="Missing key"):
        model.load_state_dict({key: value for key, value in state.items() if key != "1.bias"}, assign=True)
    model.load_state_dict(state, assign=True)
    require_same(model, eager)


@pytest.mark.parametrize("load", ["assign", "copy", "to_empty"])
def test_a_weight_that_many_modules_share_costs_linear_time(load):
    def calls(count):
        def build():
            layers = nn.ModuleList(nn.Linear(2, 2, bias=False) for _ in range(count))
            for layer in layers:
                layer.weight = layers[0].weight
            return layers

        state, made = build().state_dict(), []
        sys.setprofile(lambda frame, *_: made.append(frame.f_globals["__name__"].startswith("loadguard.")))
        try:
            model = on_meta(build)
            (model.to_empty(device="cpu") if load == "to_empty" else model).load_state_dict(
                state, True, load == "assign"
            )
        finally:
            sys.setprofile(None)
        assert len(list(model.parameters())) == 1
        return sum(made)

    assert calls(300) <= 10.5 * calls(30)
