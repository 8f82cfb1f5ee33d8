"""Tensors that a library fuses, splits or transposes. Hand-made layouts stand in for two of its releases."""

import pytest

from loadguard.cli.fingerprint.compare import compare

torch = pytest.importorskip("torch")

from loadguard.cli.fingerprint.take import held_by, take  # noqa: E402


def module_of(weights):
    root = torch.nn.Module()
    for name, weight in weights.items():
        *path, key = name.split(".")
        owner = root
        for step in path:
            if step not in owner._modules:
                owner.add_module(step, torch.nn.Module())
            owner = owner._modules[step]
        owner.register_parameter(key, torch.nn.Parameter(weight.contiguous()))
    return root


def differences(old, new):
    old, new = module_of(old), module_of(new)
    live = {name: slot.tensor for name, slot in held_by(new).items()}
    return {finding.name for finding in compare(take(old, "", {}), take(new, "", {}), live).differences}


def name(layer, expert, part):
    return f"layers.{layer}.moe.experts.{expert}.{part}.weight"


@pytest.fixture
def split():
    torch.manual_seed(0)
    return {name(i, e, part): torch.randn(4, 4) for i in range(2) for e in range(12) for part in ("w1", "w2", "w3")}


def fused(split, form=lambda stack: stack):
    return {
        f"layers.{i}.mlp.experts.{whole}": form(
            torch.stack([torch.cat([split[name(i, e, part)] for part in parts]) for e in range(12)])
        )
        for i in range(2)
        for whole, parts in (("gate_up", ("w1", "w3")), ("down", ("w2",)))
    }


@pytest.mark.parametrize("form", [lambda stack: stack, lambda stack: stack.mT, lambda stack: stack.flatten(0, 1)])
def test_experts_may_be_fused_or_split(split, form):
    assert differences(split, fused(split, form)) == set()
    assert differences(fused(split, form), split) == set()


A, B, C = name(1, 10, "w1"), name(1, 10, "w3"), name(1, 3, "w1")


@pytest.mark.parametrize(
    "damage",
    [
        lambda split: {A: split[A].nextafter(split[A] + torch.eye(4))},
        lambda split: {A: split[A].T},
        lambda split: {A: split[B], B: split[A]},
        lambda split: {A: split[C], C: split[A]},
    ],
)
def test_one_damaged_expert_is_named(split, damage):
    damaged = split | damage(split)
    assert differences(split, fused(damaged)) == damage(split).keys()
    assert "layers.1.mlp.experts.gate_up" in differences(fused(split), damaged)
    assert differences(split, damaged) == damage(split).keys()


def test_projections_of_unequal_size_may_be_fused_or_split():
    parts = {
        f"h.0.{part}.{kind}": torch.randn(rows, *shape)
        for part, rows in zip("qkv", (8, 2, 2), strict=True)
        for kind, shape in (("weight", [8]), ("bias", []))
    }
    whole = {
        f"h.0.qkv.{kind}": torch.cat([parts[f"h.0.{part}.{kind}"] for part in "qkv"]) for kind in ("weight", "bias")
    }
    assert differences(parts, whole) == differences(whole, parts) == set()
    assert differences(parts, whole | {"h.0.qkv.bias": whole["h.0.qkv.bias"][:-2]}) == {"h.0.v.bias"}


def test_a_weight_may_be_transposed_or_lose_a_dimension_of_one():
    weight = torch.randn(2, 3)
    assert differences({"w": weight}, {"w": weight.T}) == differences({"w": weight[..., None]}, {"w": weight}) == set()
    assert differences({"w": weight}, {"w": weight.reshape(3, 2)}) == {"w"}
