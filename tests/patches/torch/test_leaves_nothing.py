"""A whole model carries nothing of loadguard's, and meta stays cheap."""

import copy
import gc
import logging
import pickle
import sys
import tracemalloc
import warnings
import weakref

import pytest

torch = pytest.importorskip("torch")
nn = torch.nn

from loadguard.reproductions.tiny import Net, on_meta, require_same, trained  # noqa: E402

pytestmark = pytest.mark.usefixtures("guarded")
IDS = torch.tensor([1, 2])


def assigned(eager):
    model = on_meta()
    model.load_state_dict(eager.state_dict(), assign=True)
    return model


def copied(eager):
    model = on_meta().to_empty(device="cpu")
    model.load_state_dict(eager.state_dict())
    return model


def filled_by_hand(eager):
    model = on_meta().to_empty(device="cpu")
    model.embed.weight.data.copy_(eager.embed.weight)
    return model


def traces(model):
    return [(sorted(vars(m)), len(m._forward_pre_hooks), [vars(p) for p in m.parameters()]) for m in model.modules()]


@pytest.mark.parametrize("load", [assigned, copied])
def test_nothing_stays_on_a_loaded_model_and_the_generator_does_not_move(load):
    eager = trained(Net())
    state = torch.get_rng_state()
    model = load(eager)
    assert torch.equal(torch.get_rng_state(), state)
    assert traces(model) == traces(eager)


def test_the_guard_goes_with_the_meta_parameters_however_they_are_replaced():
    layer = on_meta(lambda: nn.Linear(2, 2))
    assert layer._forward_pre_hooks
    layer._parameters.update(nn.Linear(2, 2)._parameters)
    assert not layer._forward_pre_hooks


@pytest.mark.parametrize("load", [assigned, copied, filled_by_hand])
def test_it_pickles_copies_scripts_traces_and_compiles(load):
    eager = trained(Net())
    assert b"loadguard.core" not in pickle.dumps(load(eager))
    require_same(copy.deepcopy(load(eager)), eager)
    if hasattr(torch.jit, "script"):  # until torch 2.16
        assert torch.equal(torch.jit.script(load(eager))(IDS), eager(IDS))
        with warnings.catch_warnings():
            warnings.simplefilter("error", torch.jit.TracerWarning)
            assert torch.equal(torch.jit.trace(load(eager), IDS)(IDS), eager(IDS))
    torch.compiler.reset()
    assert torch.equal(torch.compile(load(eager), fullgraph=True, backend="eager")(IDS), eager(IDS))


@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_it_compiles_under_a_default_device(device):
    torch.compiler.reset()
    torch.set_default_device(device)
    try:
        layer = nn.Linear(2, 2)
        result = torch.compile(lambda x: layer(x) + torch.ones(2), fullgraph=True, backend="eager")(torch.ones(2))
    finally:
        torch.set_default_device(None)
    assert result.device.type == device


def test_an_ordinary_load_is_left_alone(caplog):
    caplog.set_level(logging.INFO, "loadguard")
    eager, model = trained(Net()), Net()
    model.template = torch.empty(3, device="meta")
    before = list(model.parameters()) + list(model.buffers())
    result = model.load_state_dict(eager.state_dict())
    assert str(result) == "<All keys matched successfully>"
    assert all(a is b for a, b in zip(before, [*model.parameters(), *model.buffers()], strict=True))
    assert torch.equal(model(IDS), eager(IDS))
    assert not caplog.records


def growth(action):
    for _ in range(50):
        action()
    gc.collect()
    tracemalloc.start()
    try:
        for _ in range(1000):
            action()
        gc.collect()
        sys._clear_type_cache()  # it keeps a few thousand of the attribute names that torch's C++ makes
        return tracemalloc.get_traced_memory()[0]
    finally:
        tracemalloc.stop()


def test_a_thousand_builds_on_meta_leave_nothing(stock):
    with stock():
        torchs_own = growth(on_meta)
    # Python's table of interned strings may grow during one try.
    assert any(growth(on_meta) < torchs_own + 50_000 for _ in range(2))


def test_a_thousand_forward_passes_on_meta_leave_nothing():
    class Stateful(nn.Module):
        def __init__(self):
            super().__init__()
            self.scale = nn.Parameter(torch.ones(2), requires_grad=False)
            self.register_buffer("calls", torch.zeros(2))
            self.average = torch.zeros(2)

        def forward(self, x):
            self.calls += x
            self.average = self.average + self.scale

    with torch.device("meta"):
        model, x = Stateful(), torch.ones(2)
        assert growth(lambda: model(x)) < 50_000


def test_a_meta_model_is_freed_without_the_cycle_collector():
    gc.disable()
    try:
        reference = weakref.ref(on_meta())
        assert reference() is None
    finally:
        gc.enable()


def test_a_70b_model_builds_on_meta_in_megabytes():
    transformers = pytest.importorskip("transformers")
    process = pytest.importorskip("psutil").Process()
    sizes = {"hidden_size": 8192, "intermediate_size": 28672, "num_attention_heads": 64, "num_key_value_heads": 8}
    on_meta(lambda: transformers.LlamaForCausalLM(transformers.LlamaConfig(num_hidden_layers=1, **sizes)))
    before = process.memory_info().rss
    model = on_meta(lambda: transformers.LlamaForCausalLM(transformers.LlamaConfig(num_hidden_layers=80, **sizes)))
    assert sum(parameter.numel() for parameter in model.parameters()) > 68e9
    assert process.memory_info().rss - before < 100e6
