import contextlib
import weakref

import pytest

from loadguard.cli.repairs import Repairs

torch = pytest.importorskip("torch")

from loadguard.reproductions.tiny import Net  # noqa: E402


@pytest.fixture
def needed(guarded):
    with contextlib.closing(Repairs()) as repairs:
        yield lambda: {repair.name for repair in repairs.take()}


def emptied(build):
    with torch.device("meta"):
        model = build()
    return model.to_empty(device="cpu")


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_what_reset_parameters_sets_anyway_needed_no_repair(needed, dtype):
    emptied(lambda: torch.nn.BatchNorm1d(2)).to(dtype).reset_parameters()
    assert needed() == set()


def test_what_the_program_leaves_to_loadguard_counts(needed):
    model = emptied(Net).bfloat16()
    model.embed.reset_parameters()
    assert needed() == {"head.weight", "steps", "scales[0]"}
    assert needed() == set()


def test_what_the_program_assigns_itself_needed_no_repair(needed):
    model = emptied(Net)
    model.head.weight = model.embed.weight
    model.steps, model.scales = torch.ones(4), [torch.ones(4)]
    assert needed() == set()
    assert not torch.nn.modules.module._global_parameter_registration_hooks


def test_one_model_does_not_excuse_another(needed):
    emptied(lambda: torch.nn.BatchNorm1d(2)).reset_parameters()
    model = weakref.ref(emptied(lambda: torch.nn.BatchNorm1d(2)))
    assert model() is None and "running_mean" in needed()
