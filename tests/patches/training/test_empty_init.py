"""Lightning's `init_module(empty_init=True)`."""

import pytest

import loadguard

torch = pytest.importorskip("torch")
lightning = pytest.importorskip("lightning")
nn = torch.nn

from loadguard.core.model import postponed  # noqa: E402
from loadguard.reproductions import empty_init, tiny  # noqa: E402

pytestmark = pytest.mark.usefixtures("guarded")
IDS = torch.tensor([1, 2])


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.body = nn.Embedding(50, 40, padding_idx=0), nn.Linear(40, 400)
        self.scaled, self.head = nn.Linear(400, 4), nn.Linear(4, 40)
        self.scaled.weight.data.mul_(100)
        nn.init.constant_(self.head.bias[:3], 7)
        self.register_buffer("copy", self.head.weight.detach().clone(), persistent=False)

    def forward(self, ids):
        return self.head(self.scaled(self.body(self.embed(ids))))


def empty(build=Net, **options):
    with lightning.Fabric(accelerator="cpu", **options).init_module(empty_init=True):
        return build()


def require_new_layers(model):
    assert 4.5 < model.scaled.weight.abs().max() <= 5
    assert 0.4 < model.head.weight.abs().max() <= 0.5
    assert model.head.bias[:3].eq(7).all()
    assert 0.3 < model.head.bias[3:].abs().max() <= 0.5
    assert torch.equal(model.copy, model.head.weight)
    assert loadguard.audit(model, deep=True).ok


def test_the_reproduction():
    empty_init.reproduce(None)


def test_layers_that_the_checkpoint_lacks_are_initialised_by_the_load():
    model, state = empty(), tiny.trained(Net()).state_dict()
    model.load_state_dict({key: state[key] for key in state if key.startswith(("embed", "body"))}, strict=False)
    require_new_layers(model)
    assert torch.equal(model.body.weight, state["body.weight"])


@pytest.mark.parametrize("finish", [lambda model: model(IDS), lambda model: loadguard.materialize(model, "cpu")])
def test_with_no_load(finish):
    finish(model := empty())
    require_new_layers(model)
    assert not model.embed.weight[0].any()
    assert not any(module._forward_pre_hooks for module in model.modules())


def test_a_whole_load_draws_nothing_and_leaves_nothing(stock, monkeypatch):
    def build():
        return nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4)).double()

    eager = build()
    monkeypatch.setattr(postponed, "replay", None)
    monkeypatch.setattr("loadguard.core.model.fill.replay", None)
    state, model = torch.get_rng_state(), empty(build)
    for key, value in eager.state_dict().items():  # shard by shard
        if key.startswith("0.bias"):
            model.load_state_dict({key: value}, strict=False)
    model.load_state_dict(eager.state_dict())
    tiny.require_same(model, eager)
    assert torch.equal(torch.get_rng_state(), state)
    assert not any(module._forward_pre_hooks for module in model.modules())
    assert not nn.modules.module._global_parameter_registration_hooks


def test_the_callers_own_initialiser_stays():
    model = empty(lambda: nn.Linear(4, 1), precision="bf16-true")
    model.weight.data.fill_(2)
    nn.init.zeros_(model.bias)
    assert model(torch.ones(4, dtype=torch.bfloat16)).item() == 8
