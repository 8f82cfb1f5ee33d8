"""A sample of `python -m benchmarks.sweep`, and proof that its comparison can fail."""

import copy

import pytest

torch = pytest.importorskip("torch")

from benchmarks.sweep.compare import Reference  # noqa: E402
from benchmarks.sweep.hollow import HollowWeights, is_drawn, is_hollow  # noqa: E402
from benchmarks.sweep.suites import SUITES  # noqa: E402
from benchmarks.sweep.trial import RIGHT, run_trial  # noqa: E402
from loadguard.reproductions.tiny import Net  # noqa: E402


def verdicts(suite, name):
    pytest.importorskip(SUITES[suite].library)
    loads = run_trial(SUITES[suite], name)["loads"]
    return {side: {sides[side] for sides in loads.values()} for side in ("stock", "guarded")}


@pytest.mark.parametrize(
    ("suite", "name"),
    [
        *(("transformers", name) for name in ("bert", "clip", "llama", "xglm")),
        ("timm", "swin_tiny_patch4_window7_224"),
        ("open_clip", "ViT-S-32"),
    ],
)
def test_meta_recipes_are_right_only_when_guarded(suite, name):
    found = verdicts(suite, name)
    assert found["guarded"] == {(RIGHT, "")}
    assert found["stock"] != {(RIGHT, "")}


@pytest.mark.parametrize(
    ("suite", "name"),
    [
        *(("transformers-saved", name) for name in ("bart", "llava", "mixtral")),
        ("transformers", "t5"),
        ("diffusers", "AutoencoderKL"),
        ("diffusers-saved", "AutoencoderKL"),
    ],
)
def test_a_right_load_raises_no_alarm(suite, name):
    assert verdicts(suite, name)["guarded"] == {(RIGHT, "")}


def test_each_kind_of_difference_is_seen():
    eager = Net()
    eager.rate = 0.1
    reference, model = Reference(eager), copy.deepcopy(eager)
    assert reference.differences(model) == []
    model.steps = torch.nextafter(model.steps, torch.tensor(9.0))
    model.scales[0] = model.scales[0].to("meta")
    model.head.weight = torch.nn.Parameter(model.embed.weight.detach())
    model.rate = 0.2
    assert set(reference.differences(model)) == {
        "steps differs",
        "scales[0] is on meta",
        "head.weight is not tied to embed.weight",
        "rate is another number",
    }


def test_the_reference_skips_only_large_random_values():
    with HollowWeights():
        weight, noise = torch.nn.Linear(512, 512).weight, torch.randn(4) * 2
        mask = torch.empty(512, 512).normal_().fill_(1).triu_()
    assert is_hollow(weight)
    assert is_drawn(noise) and not is_hollow(noise)
    assert not is_drawn(mask) and torch.equal(mask, torch.ones(512, 512).triu())
