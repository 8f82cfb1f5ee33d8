"""Tensors that a model holds in neither an attribute nor a plain container."""

import collections
import dataclasses
import functools
from types import SimpleNamespace

import pytest

import loadguard

torch = pytest.importorskip("torch")
nn = torch.nn

from loadguard.reproductions import tiny  # noqa: E402

pytestmark = pytest.mark.usefixtures("guarded")
INPUT = torch.tensor([1.0, 2.0])


def table():
    return torch.arange(4.0).view(2, 2) + 1


@dataclasses.dataclass(slots=True)
class Slotted:
    weight: object

    def apply(self, x):
        return nn.functional.linear(x, self.weight)


class Mixer(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("weight", table(), persistent=False)

    def forward(self, x):
        return nn.functional.linear(x, self.weight)


def closing_over(holder, get):
    return lambda x: nn.functional.linear(x, get(holder))


# Each gives a function. On the CPU, `linear` takes a meta weight and returns garbage.
HOLDERS = {
    "closure": lambda: closing_over(table().t(), lambda weight: weight),
    "partial": lambda: functools.partial(nn.functional.linear, weight=table()),
    "method": lambda: Slotted(table()).apply,
    "objects": lambda: closing_over(SimpleNamespace(a=collections.deque([Slotted(table())])), lambda h: h.a[0].weight),
    "distribution": lambda: torch.distributions.Independent(torch.distributions.Normal(table(), 1.0), 1).log_prob,
    "unregistered module": lambda: functools.partial(Mixer()),
}


class Host(nn.Module):
    def __init__(self, make):
        super().__init__()
        self.proj = nn.Linear(2, 2)
        self.function = make()

    def forward(self, x):
        return self.function(self.proj(x))


def on_meta(make):
    with torch.device("meta"):
        return Host(make)


def pretrained(make, folder):
    pytest.importorskip("transformers")

    class Model(tiny.custom_base()):
        def __init__(self, config):
            super().__init__(config)
            self.host = Host(make)
            self.post_init()

    eager = tiny.saved(Model, folder)
    return Model.from_pretrained(folder, low_cpu_mem_usage=True).host, eager.host


@pytest.mark.parametrize("make", HOLDERS.values(), ids=HOLDERS)
@pytest.mark.parametrize("way", ["assign", "copy", "to_empty", "from_pretrained"])
def test_they_get_the_constructors_values(make, way, tmp_path):
    if way == "from_pretrained":
        model, eager = pretrained(make, tmp_path)
    else:
        model, eager = on_meta(make), Host(make)
        if way == "to_empty":
            model.to_empty(device="cpu")
        model.load_state_dict(eager.state_dict(), assign=way == "assign")
    assert torch.allclose(model(INPUT), eager(INPUT))


def test_an_unregistered_layer_raises_when_it_is_called(tmp_path):
    model, _ = pretrained(lambda: functools.partial(nn.Linear(2, 2)), tmp_path)
    with pytest.raises(loadguard.LoadError, match="weight, bias: on the meta device"):
        model(INPUT)


@functools.cache
def cached_table():
    return table()


def test_a_meta_tensor_in_a_global_cache_is_refused_when_it_is_read():
    class Cached(nn.Linear):
        def forward(self, x):
            return nn.functional.linear(x, cached_table())

    with torch.device("meta"):
        model, _ = Cached(2, 2), cached_table()
    model.load_state_dict(nn.Linear(2, 2).state_dict(), assign=True)
    with pytest.raises(loadguard.LoadError, match="a tensor inside cached_table"):
        model(INPUT)
    assert cached_table().is_meta
    cached_table.cache_clear()
    assert torch.equal(model(INPUT), table() @ INPUT)


def test_somebody_elses_meta_tensors_are_left_alone():
    with torch.device("meta"):
        other, noise = nn.LayerNorm(2), torch.randn(2)
    model, state = on_meta(lambda: torch.relu), Host(lambda: torch.relu).state_dict()
    model.trainer = SimpleNamespace(parts=SimpleNamespace(model=other, optimizer=[other.weight], noise=noise))
    model.load_state_dict(state, assign=True)
    assert loadguard.audit(model).ok
    assert other.weight.is_meta
    assert noise.is_meta


@pytest.mark.parametrize("to_empty", [False, True])
def test_a_view_of_a_weight_does_not_get_its_initial_values(to_empty):
    with torch.device("meta"):
        model = nn.LayerNorm(2)
    model.scale = functools.partial(torch.mul, model.weight.detach())
    if to_empty:
        model.to_empty(device="cpu")
    model.load_state_dict(tiny.trained(nn.LayerNorm(2)).state_dict(), assign=True)
    assert model.scale.args[0].is_meta
