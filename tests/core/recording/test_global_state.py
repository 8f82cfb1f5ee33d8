"""Builds and replays leave the default dtype, the global generator and the program's memory alone."""

from unittest import mock

import pytest

import loadguard

torch = pytest.importorskip("torch")
nn = torch.nn

from loadguard.reproductions.tiny import on_meta, require_same, trained  # noqa: E402

pytestmark = pytest.mark.usefixtures("guarded")


MAKES = {
    "factory": lambda: torch.linspace(0, 1, 300),
    "list": lambda: torch.tensor([0.1, 0.7]),
    "division": lambda: torch.arange(300) / 7,
    "function of integers": lambda: torch.arange(300).sin(),
    "power": lambda: 10000 ** (torch.arange(0, 64, 2) / 64),
    "comparison": lambda: torch.arange(600) > 512.5,
    "choice": lambda: torch.where(torch.arange(4) > 1, 0.1, 0.7),
    "window": lambda: torch.hann_window(30),
    "uniform": lambda: torch.ones(3) / 3,
}


def holding(make):
    layer = nn.LayerNorm(2)
    layer.register_buffer("value", make(), persistent=False)
    return layer


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64])
@pytest.mark.parametrize("make", MAKES.values(), ids=MAKES)
def test_a_replay_gives_the_default_dtype_of_its_time_without_setting_it(dtype, make):
    torch.set_default_dtype(dtype)
    try:
        eager, model = holding(make), on_meta(lambda: holding(make))
    finally:
        torch.set_default_dtype(torch.float32)
    with mock.patch("torch._C._set_default_dtype", side_effect=AssertionError):
        model.load_state_dict(eager.state_dict(), assign=True)
    require_same(model, eager)


def test_random_buffers_follow_the_seed_and_leave_the_generator_where_it_was():
    def load():
        layers = [on_meta(lambda: holding(lambda: torch.randn(4))) for _ in range(2)]
        torch.manual_seed(3)
        state = torch.get_rng_state()
        with mock.patch("torch.set_rng_state", side_effect=AssertionError):
            for layer in layers:
                layer.load_state_dict({"weight": torch.ones(2), "bias": torch.ones(2)}, assign=True)
        assert torch.equal(torch.get_rng_state(), state)
        return [layer.value.tolist() for layer in layers]

    first, second = load()
    assert first != second
    assert load() == [first, second]


def test_a_transformers_build_and_a_twin_rewind_nothing():
    transformers = pytest.importorskip("transformers")
    config = transformers.LlamaConfig(hidden_size=8, intermediate_size=8, num_hidden_layers=1, num_attention_heads=2)
    eager, state = trained(holding(lambda: torch.ones(2))), torch.get_rng_state()
    with mock.patch("torch.set_rng_state", side_effect=AssertionError):
        on_meta(lambda: transformers.LlamaForCausalLM(config))
        state = torch.get_rng_state()
        loadguard.restore(eager, lambda: holding(lambda: torch.rand(2, device="cpu")))
    assert torch.equal(torch.get_rng_state(), state)


def allocated_by(action):
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        action()
    return sum(max(event.nbytes(), 0) for event in profile.kineto_results.events() if event.name() == "[memory]")


@pytest.mark.parametrize("make", [torch.empty_like, torch.ones_like, lambda real, device: real.to(device)])
def test_a_meta_tensor_after_a_real_one_does_not_copy_it(make):
    real = torch.ones(1 << 22)
    assert allocated_by(lambda: on_meta(lambda: make(real, device="meta"))) < 1 << 20


@pytest.mark.parametrize("size", [4, 4096])
def test_a_mistake_in_a_dry_run_stays_cheap_and_keeps_its_words(size, stock):
    def errors():
        for call in (lambda: torch.ones(size, size) @ torch.ones(3, 3), lambda: torch.ones(4096, 4096).sum().item()):
            with pytest.raises(RuntimeError) as caught:
                on_meta(call)
            yield str(caught.value)

    with stock():
        expected = list(errors())
    assert list(errors()) == expected
    assert allocated_by(lambda: list(errors())) < 1 << 20


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="torch 2.16 has no TorchScript")
def test_torchscript_still_knows_manual_seed():
    def noise():
        torch.manual_seed(1)
        return torch.rand(2)

    assert torch.equal(torch.jit.script(noise)(), noise())
