"""A reentrant checkpoint none of whose inputs needs a gradient."""

import copy
import functools

import pytest

import loadguard

torch = pytest.importorskip("torch")
nn = torch.nn

from torch.utils.checkpoint import checkpoint  # noqa: E402

pytestmark = pytest.mark.usefixtures("guarded")

FORMS = [
    lambda layer: layer,
    lambda layer: layer.__call__,
    lambda layer: functools.partial(layer.forward),
    lambda layer: lambda x: layer(x),
]


@pytest.mark.parametrize("form", FORMS)
def test_the_gradients_are_those_of_a_plain_call_and_the_layer_runs_again(form):
    layer, inputs, runs = nn.Sequential(nn.Linear(8, 8), nn.Dropout(), nn.Linear(8, 8)), torch.ones(3, 8), []
    plain = copy.deepcopy(layer)
    layer[0].register_forward_pre_hook(lambda *_: runs.append(1))
    for run in (plain, functools.partial(checkpoint, form(layer), use_reentrant=True)):
        torch.manual_seed(0)
        run(inputs).sum().backward()
    assert all(torch.equal(a.grad, b.grad) for a, b in zip(layer.parameters(), plain.parameters(), strict=True))
    assert len(runs) == 2


def test_a_frozen_layer_runs_as_it_did():
    layer, modes = nn.Linear(2, 2).requires_grad_(False), []
    layer.register_forward_pre_hook(lambda *_: modes.append(torch.is_grad_enabled()))
    with pytest.warns(UserWarning, match="None of the inputs"):
        assert not checkpoint(layer, torch.ones(2), use_reentrant=True).requires_grad
    assert modes == [False]


def test_an_input_that_needs_a_gradient_keeps_it_reentrant():
    result = checkpoint(nn.Linear(2, 2), torch.ones(2, requires_grad=True), use_reentrant=True)
    assert "CheckpointFunction" in result.grad_fn.name()


def test_lora_behind_frozen_embeddings():
    peft, transformers = pytest.importorskip("peft"), pytest.importorskip("transformers")
    from loadguard.reproductions import tiny

    base = transformers.CLIPVisionModel(tiny.clip_config().vision_config)
    model = peft.get_peft_model(base, peft.LoraConfig(r=2, target_modules=["q_proj"], init_lora_weights=False)).train()
    plain, pixels = copy.deepcopy(model), torch.randn(2, 3, 8, 8)
    model.gradient_checkpointing_enable({"use_reentrant": True})
    for each in (model, plain):
        each(pixel_values=pixels)[0].square().sum().backward()
    pairs = [pair for pair in zip(model.parameters(), plain.parameters(), strict=True) if pair[0].requires_grad]
    assert pairs
    assert all(torch.equal(ours.grad, theirs.grad) for ours, theirs in pairs)
    assert loadguard.audit(model).ok
