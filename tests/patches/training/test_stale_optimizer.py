"""An optimizer that was made on meta."""

import copy
import pickle

import pytest

import loadguard

torch = pytest.importorskip("torch")
nn = torch.nn

from loadguard.reproductions import tiny  # noqa: E402

pytestmark = pytest.mark.usefixtures("guarded")
IDS = torch.tensor([1, 2])


def by_hand(model, state):
    model.embed.weight = model.head.weight = nn.Parameter(state["embed.weight"])


LOADS = [
    lambda model, state: model.load_state_dict(state, assign=True),
    lambda model, state: model.load_state_dict(state),
    lambda model, state: model.to_empty(device="cpu").load_state_dict(state),
    lambda model, state: loadguard.materialize(model, "cpu").load_state_dict(state),
    by_hand,
]


def train(model, optimizer):
    def closure():
        optimizer.zero_grad()
        (loss := model(IDS).square().mean()).backward()
        return loss

    model(IDS).sum().backward()  # a gradient that the first zero_grad must clear
    for _ in range(2):
        optimizer.step(closure)


def started(kind=torch.optim.AdamW, load=LOADS[0]):
    eager, model = tiny.trained(tiny.Net()), tiny.on_meta()
    optimizer = kind(model.parameters(), lr=0.01)
    load(model, copy.deepcopy(eager.state_dict()))
    return eager, model, optimizer


@pytest.mark.parametrize("kind", [torch.optim.SGD, torch.optim.AdamW, torch.optim.LBFGS])
@pytest.mark.parametrize("load", LOADS)
def test_it_trains_as_one_that_was_made_after_the_load(kind, load):
    eager, model, optimizer = started(kind, load)
    train(model, optimizer)
    train(eager, kind(eager.parameters(), lr=0.01))
    tiny.require_same(model, eager)
    assert not optimizer._optimizer_step_pre_hooks


def test_its_saved_state_goes_to_the_real_parameters():
    eager, model, optimizer = started()
    train(eager, reference := torch.optim.AdamW(eager.parameters(), lr=0.01))
    model.load_state_dict(eager.state_dict())
    optimizer.load_state_dict(copy.deepcopy(reference.state_dict()))
    train(model, optimizer)
    train(eager, reference)
    tiny.require_same(model, eager)


def test_state_that_was_made_on_meta_is_refused():
    _, model, optimizer = started(torch.optim.Adagrad)
    model(IDS).sum().backward()
    with pytest.raises(loadguard.LoadError, match="Make the optimizer after the load"):
        optimizer.step()


def test_a_program_that_mends_it_finds_it_as_it_was():
    eager, model, optimizer = started()
    assert b"loadguard" not in pickle.dumps(optimizer)
    assert all(weight.is_meta for weight in optimizer.param_groups[0]["params"])
    optimizer.add_param_group({"params": model.parameters()})
    train(model, optimizer)
    train(eager, torch.optim.AdamW(eager.parameters(), lr=0.01))
    tiny.require_same(model, eager)


def test_a_second_optimizer_trains_alone():
    eager, model, leftover = started()
    train(model, optimizer := torch.optim.AdamW(model.parameters(), lr=0.01))
    leftover.step()
    train(eager, torch.optim.AdamW(eager.parameters(), lr=0.01))
    tiny.require_same(model, eager)
    assert optimizer.state


def test_a_dry_run_stays_on_meta():
    model = tiny.on_meta(lambda: nn.Linear(2, 2))
    optimizer = torch.optim.AdamW(model.parameters())
    model(torch.ones(2, device="meta")).sum().backward()
    optimizer.step()
    model.load_state_dict(nn.Linear(2, 2).state_dict(), assign=True)
    model(torch.ones(2)).sum().backward()
    optimizer.step()
    assert all(weight.is_meta for weight in optimizer.state)


def test_a_compiled_step():
    eager, model, optimizer = started(torch.optim.SGD)
    torch.compiler.reset()
    model(IDS).sum().backward()
    torch.compile(optimizer.step, backend="eager")()
    assert not torch.equal(model.embed.weight, eager.embed.weight)
