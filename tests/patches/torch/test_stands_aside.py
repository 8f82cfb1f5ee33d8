"""A model that never had a meta or unfilled tensor gets torch's own call, once, with the caller's own arguments."""

import gc
import io
import pickle
import sys
import weakref
from pathlib import Path

import pytest

import loadguard
from loadguard import LoadError

torch = pytest.importorskip("torch")
nn = torch.nn

from loadguard.reproductions.tiny import Net, on_meta, require_same, trained  # noqa: E402

pytestmark = pytest.mark.usefixtures("guarded")


def our_calls(action):
    names = []
    sys.setprofile(lambda frame, event, _: event == "call" and names.append(frame.f_globals["__name__"]))
    try:
        action()
    finally:
        sys.setprofile(None)
    return sum(name.startswith("loadguard.") for name in names)


@pytest.mark.parametrize(
    "start", [nn.Sequential, lambda *layers: nn.Sequential(*layers, nn.Linear(1, 1, device="meta"))]
)
@pytest.mark.parametrize("convert", ["bfloat16", "half", "double"])
def test_a_child_is_handed_torchs_own_function(start, convert, stock):
    class Spy(nn.Module):
        def _apply(self, fn, *args, **kwargs):
            self.seen = fn.__qualname__
            return super()._apply(fn, *args, **kwargs)

    with stock():
        expected = getattr(start(Spy()), convert)()[0].seen
    assert getattr(start(Spy()), convert)()[0].seen == expected


def test_a_deep_model_is_cast_with_torchs_own_depth_of_calls():
    model = leaf = nn.Linear(2, 2)
    for _ in range(600):
        model = nn.Sequential(model)
    model.double()
    assert leaf.weight.dtype == torch.float64


class Options(dict):
    def __init__(self):
        super().__init__(items=3, values=[1])
        self.__dict__ = self


@pytest.mark.parametrize("build", [Net, on_meta])
def test_odd_attributes_are_no_obstacle(build):
    model, eager = build(), trained(Net())
    owner = Options()
    model.options, model.owner, model.nested = Options(), weakref.proxy(owner), [weakref.proxy(owner)]
    del owner
    gc.collect()
    model.load_state_dict(eager.state_dict())
    assert torch.equal(model(torch.arange(2)), eager(torch.arange(2)))


@pytest.mark.parametrize("assign", [False, True])
def test_nobody_walks_the_attributes_of_an_eager_model(assign):
    model = Net()
    state = model.state_dict()
    model.load_state_dict(dict(state), assign=assign)
    bare = our_calls(lambda: model.load_state_dict(dict(state), assign=assign))
    model.replay = [(torch.zeros(1), [index]) for index in range(1000)]
    assert our_calls(lambda: model.load_state_dict(dict(state), assign=assign)) <= bare


def test_other_default_devices_run_none_of_our_code():
    with torch.device("cpu"):
        assert our_calls(lambda: torch.ones(2) + 1) == 0


@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.parametrize("keys", [("weight", "other"), ("module.weight", "module.bias")])
def test_load_hooks_run_once(strict, keys):
    layer, calls = nn.LayerNorm(2), []
    layer.register_load_state_dict_post_hook(lambda *_: calls.append(1))
    try:
        layer.load_state_dict(dict.fromkeys(keys, torch.ones(2)), strict)
    except RuntimeError as error:
        assert "other" in str(error)
    assert calls == [1]


def test_a_hook_that_takes_prefixed_keys_gets_them():
    layer, seen = nn.LayerNorm(2), []

    def strip(state, *_):
        seen.append(list(state))
        state.update({key[len("module.") :]: state.pop(key) for key in list(state)})

    layer._register_load_state_dict_pre_hook(strip)
    layer.load_state_dict(layer.state_dict(prefix="module."))
    assert seen == [["module.weight", "module.bias"]]


@pytest.mark.parametrize("strict", [False, True])
def test_a_wrapper_deep_in_the_keys_is_still_dropped(strict):
    eager, model = trained(nn.Sequential(Net(), nn.Linear(2, 2))), nn.Sequential(Net(), nn.Linear(2, 2))
    model.load_state_dict(nn.Sequential(eager[0], nn.DataParallel(eager[1])).state_dict(), strict)
    require_same(model, eager)


def test_an_old_head_of_another_size_is_not_renamed_onto_the_new_one():
    old = nn.ModuleDict({"body": nn.Linear(2, 2), "head": nn.DataParallel(nn.Linear(2, 9))})
    new = nn.ModuleDict({"body": nn.Linear(2, 2), "head": nn.Linear(2, 5)})
    assert new.load_state_dict(old.state_dict(), strict=False).missing_keys == ["head.weight", "head.bias"]


def test_a_module_that_points_back_at_its_parent_is_walked_once():
    model = on_meta()
    model.embed.parent = model
    assert [finding.name for finding in loadguard.audit(model).findings if "parent" in finding.name] == []


@pytest.mark.parametrize("persistent", [False, True])
def test_to_empty_gives_each_buffer_dense_memory_of_its_own(persistent):
    constant = torch.zeros(3)

    def build():
        layer = nn.LayerNorm(2)
        layer.register_buffer("mean", constant, persistent)
        layer.register_buffer("mask", torch.ones(4, 4).tril().expand(2, 4, 4), persistent)
        return layer

    model = on_meta(build).to_empty(device="cpu")
    assert torch.equal(model.mask, build().mask)
    for buffer in model.buffers():
        buffer.copy_(torch.ones_like(buffer))
    assert not constant.any()


@pytest.mark.parametrize("build", [lambda: nn.Linear(2, 2), lambda: nn.GRU(2, 2)])
@pytest.mark.parametrize("to_empty", [False, True])
def test_the_pickle_of_an_unfilled_model_names_nothing_of_ours(build, to_empty):
    model = on_meta(build).to_empty(device="cpu") if to_empty else on_meta(build)
    torch.save(model, file := io.BytesIO())
    assert b"loadguard" not in file.getvalue()
    with pytest.raises(LoadError):
        model(torch.ones(1, 2))


def test_nor_does_the_pickle_of_its_traced_graph():
    assert b"loadguard" not in pickle.dumps(torch.fx.symbolic_trace(on_meta(Scaled)))


class Scaled(nn.Module):
    def __init__(self):
        super().__init__()
        self.scale = nn.Parameter(torch.ones(3))

    def forward(self, x):
        return x * self.scale


def test_to_empty_keeps_a_buffer_in_inference_mode():
    with torch.inference_mode():
        model = nn.Module()
        model.register_buffer("ones", torch.ones(1).expand(5))
        assert model.to_empty(device="cpu").ones.tolist() == [1] * 5


@pytest.mark.skipif(torch.__version__ < "2.4", reason="it was pickled by a later torch")
def test_a_meta_model_that_version_0_2_pickled_opens_and_loads():
    file = Path(__file__).with_name("meta_model_pickled_by_0.2.0.pt")
    assert b"loadguard.core.guard" in file.read_bytes()
    model, eager = torch.load(file, weights_only=False), nn.Linear(2, 2)
    with pytest.raises(LoadError, match="weight, bias"):
        model(torch.ones(2))
    model.load_state_dict(eager.state_dict())
    assert torch.equal(model(torch.ones(2)), eager(torch.ones(2)))
    assert not model._forward_pre_hooks
