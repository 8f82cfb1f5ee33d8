"""Where loadguard takes a shorter way than torch, the outcome is torch's: the same state, or the same error."""

import collections
import copy
import inspect
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

import loadguard

torch = pytest.importorskip("torch")
nn = torch.nn

from loadguard.reproductions.tiny import Net, trained  # noqa: E402

pytestmark = pytest.mark.usefixtures("guarded")


def outcome(action):
    try:
        return action()
    except (AttributeError, KeyError, RuntimeError, TypeError) as error:
        return type(error), str(error)


class Spying:
    """A mixin that comes after Module, which hands it every plain attribute."""

    def __setattr__(self, name, value):
        vars(self).setdefault("seen", []).append(name)
        super().__setattr__(name, value)


class Host(nn.Module, Spying):
    doubled = property(lambda self: self.half_of_it * 2, lambda self, value: setattr(self, "half_of_it", value))


VALUES = {"number": lambda: 3, "none": lambda: None, "list": list, "module": nn.ReLU, "tensor": lambda: torch.ones(1)}
VALUES["parameter"] = lambda: nn.Parameter(torch.ones(1))


@given(
    st.lists(st.tuples(st.sampled_from(["a", "a.b", "buffer", "doubled", "training"]), st.sampled_from(sorted(VALUES))))
)
def test_setting_attributes(stock, assignments):
    def run():
        host = Host()
        host.register_buffer("buffer", torch.ones(1), persistent=False)
        errors = [outcome(lambda n=name, k=kind: setattr(host, n, VALUES[k]())) for name, kind in assignments]
        return errors, repr(vars(host))

    with stock():
        expected = run()
    assert run() == expected


def test_a_parameter_reaches_the_registration_hooks():
    other = nn.Parameter(torch.ones(1))
    handle = nn.modules.module.register_module_parameter_registration_hook(lambda *_: other)
    try:
        assert nn.LayerNorm(1).weight is other
    finally:
        handle.remove()


def test_a_child_reaches_the_registration_hooks():
    handle = nn.modules.module.register_module_module_registration_hook(lambda *_: nn.Tanh())
    try:
        host = nn.Module()
        host.child = nn.ReLU()
    finally:
        handle.remove()
    assert type(host.child) is nn.Tanh


def test_an_earlier_wrapper_of_setattr_gets_every_call(stock, monkeypatch):
    names, original = [], inspect.unwrap(nn.Module.__setattr__)
    with stock():
        monkeypatch.setattr(nn.Module, "__setattr__", lambda m, n, v: (names.append(n), original(m, n, v))[1])
    nn.Module().width = 3
    loadguard.uninstall()
    assert names == ["width"]


def with_hook(model, _):
    model.embed._register_load_state_dict_pre_hook(lambda state, *_: state.update({"embed.weight": torch.ones(6, 4)}))


def in_inference_mode(model, _):
    with torch.inference_mode():
        model.head.weight = nn.Parameter(torch.ones(6, 4))


CHANGES = {
    "nothing": lambda model, state: None,
    "dtype": lambda model, state: state.update({key: value.double() for key, value in state.items()}),
    "integers": lambda model, state: state.update({key: value.long() for key, value in state.items()}),
    "shape": lambda model, state: state.update({"head.weight": torch.ones(2)}),
    "missing": lambda model, state: state.pop("head.weight"),
    "unexpected": lambda model, state: state.update(steps=torch.ones(4)),
    "no tensor": lambda model, state: state.update({"head.weight": 3}),
    "tie with two values": lambda model, state: state.update({"head.weight": torch.ones(6, 4)}),
    "hook": with_hook,
    "inference mode": in_inference_mode,
}


@pytest.mark.parametrize("assign", [False, True])
@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
def test_loading_into_an_eager_model(stock, change, assign):
    eager, saved = Net(), trained(Net())

    def run():
        model, state = copy.deepcopy(eager), collections.OrderedDict(saved.state_dict())
        change(model, state)
        return outcome(lambda: model.load_state_dict(state, assign=assign)), repr(model.state_dict())

    with stock():
        expected = run()
    assert run() == expected


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize("kernel", [1, 3])
def test_to_empty_keeps_strides(stock, layout, kernel):
    def run():
        model = nn.Conv2d(2, 4, kernel, device="meta").to(memory_format=layout).to_empty(device="cpu")
        return [(weight.stride(), weight.dtype, weight.requires_grad) for weight in model.parameters()]

    with stock():
        expected = run()
    assert run() == expected


def test_ten_times_the_tensors_take_no_more_than_ten_times_our_calls():
    def calls(count):
        def build():
            return nn.ModuleList(Net() for _ in range(count))

        state, ours = build().state_dict(), []
        sys.setprofile(lambda frame, *_: ours.append(frame.f_globals["__name__"].startswith("loadguard.")))
        try:
            with torch.device("meta"):
                model = build()
            model.load_state_dict(state, assign=True)
        finally:
            sys.setprofile(None)
        return sum(ours)

    assert 5 * calls(20) < calls(200) <= 10 * calls(20)
