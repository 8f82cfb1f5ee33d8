"""audit() and restore()."""

import pickle

import pytest

import loadguard

torch = pytest.importorskip("torch")

from loadguard.reproductions.tiny import Net, require_same, trained  # noqa: E402


def names(report):
    return [finding.name for finding in report.findings]


def stock_load(eager, to_empty):
    with torch.device("meta"):
        model = Net()
    if to_empty:
        model.to_empty(device="cpu")
    model.load_state_dict(eager.state_dict(), assign=True)
    return model


@pytest.mark.parametrize("to_empty", [False, True])
def test_restore_repairs_from_a_twin_what_was_loaded_without_loadguard(to_empty):
    eager = trained(Net())
    model = stock_load(eager, to_empty)
    assert "scales[0]" in names(loadguard.audit(model))
    with pytest.raises(loadguard.LoadError, match=r"scales\[0\].*restore\(model, build\)"):
        loadguard.restore(model)
    state = torch.get_rng_state()
    assert loadguard.restore(model, Net) is model
    assert torch.equal(torch.get_rng_state(), state)
    require_same(model, eager)
    assert loadguard.audit(model, deep=True).ok


def test_restore_never_invents_weights(guarded):
    with torch.device("meta"):
        model = Net()
    with pytest.raises(loadguard.LoadError, match=r"embed\.weight, head\.weight"):
        loadguard.restore(model, Net)


def test_restore_refuses_a_twin_of_another_shape():
    with pytest.raises(loadguard.LoadError, match="weight: has another shape"):
        loadguard.restore(torch.nn.Linear(2, 2), lambda: torch.nn.Linear(3, 2))


def test_audit_sees_unfilled_memory_and_changes_nothing(guarded):
    with torch.device("meta"):
        model = Net()
    assert names(loadguard.audit(model)) == ["steps", "scales[0]", "embed.weight", "head.weight"]
    assert model.steps.is_meta
    report = loadguard.audit(model.to_empty(device="cpu").half())
    assert (names(report), report.ok) == (["embed.weight", "head.weight"], False)
    assert "uninitialised memory" in str(report)


def test_a_deep_audit_finds_bad_values_but_lets_masks_be_infinite():
    model = torch.nn.Linear(3, 3)
    model.register_buffer("mask", torch.full((2,), -torch.inf))
    model.weight.data[1, 1], model.bias.data[0] = torch.nan, torch.inf
    assert loadguard.audit(model).ok
    assert [(f.kind, f.name) for f in loadguard.audit(model, deep=True).findings] == [
        ("nan", "weight"),
        ("inf", "bias"),
    ]


def test_audit_says_what_it_takes():
    with pytest.raises(TypeError, match="Module or a pipeline"):
        loadguard.audit("model.safetensors")


def test_the_error_counts_names_escapes_them_and_pickles():
    error = loadguard.LoadError(
        loadguard.Finding("meta", f"w{i}\n\x1b", "on meta", "Load it.", "Net") for i in range(9)
    )
    assert str(error).startswith(r"Net: w0\n\x1b, w1")
    assert str(error).endswith("and 4 more (9 in all): on meta. Load it.")
    assert pickle.loads(pickle.dumps(error)).findings == error.findings
