"""`allow`, and the advice in every refusal."""

import ast
import re
import threading

import pytest
from hypothesis import given
from hypothesis import strategies as st

import loadguard
from loadguard import Finding, LoadError
from loadguard.refusal import covering, matches, refuse

torch = pytest.importorskip("torch")
nn = torch.nn

from loadguard.reproductions import tiny  # noqa: E402

pytestmark = [pytest.mark.usefixtures("guarded"), pytest.mark.filterwarnings("error::RuntimeWarning")]
X = torch.ones(1, 2)


def advised(error):
    return ast.literal_eval(re.search(r"loadguard\.allow\((.*)\):`", str(error))[1] + ",")


def without_head():
    model = tiny.on_meta(lambda: nn.Sequential(nn.Linear(2, 2), nn.LayerNorm(2)))
    model.load_state_dict(nn.Linear(2, 2).state_dict(prefix="0."), strict=False, assign=True)
    return model


@given(st.lists(st.text("ab.[]?*1", min_size=1), min_size=1, max_size=30))
def test_the_advice_covers_every_name(names):
    patterns = covering(Finding("meta", name, "") for name in names)
    assert all(matches(name, patterns) for name in names)


def test_only_a_star_is_special():
    assert matches("scales[0]", ["scales[0]"])
    assert not matches("scales0", ["scales[0]", "scales?"])


@pytest.mark.parametrize("use", [lambda model: model(X), lambda model: model.to("cpu")(X)])
def test_the_advice_of_an_error_accepts_the_load_for_its_later_use(use):
    with pytest.raises(LoadError) as caught:
        use(without_head())
    assert advised(caught.value) == ("1.weight", "1.bias")
    with loadguard.allow(*advised(caught.value)):
        model = without_head()
    assert use(nn.Sequential(model)).isfinite().all()
    tiny.require_same(model[1], nn.LayerNorm(2))


def test_what_is_not_named_is_still_refused():
    with loadguard.allow("1.bias"), pytest.raises(LoadError) as caught:
        without_head()(X)
    assert [finding.name for finding in caught.value.findings] == ["1.weight"]


def test_a_star_turns_a_refusal_into_a_warning():
    with loadguard.allow("*"):
        model = nn.utils.skip_init(nn.Linear, 2, 2)
    with pytest.warns(RuntimeWarning, match="weight, bias: uninitialised"):
        assert model(X).shape == (1, 2)


def test_a_star_gives_no_memory_to_a_tower_that_nothing_uses():
    with loadguard.allow("*"):
        model = without_head()
        model[0](X)
    assert model[1].weight.is_meta


def test_it_holds_for_the_calling_thread_alone():
    errors = []

    def other():
        with pytest.raises(LoadError) as caught:
            refuse([Finding("meta", "a.b", "lost")])
        errors.append(caught.value)

    with loadguard.allow("a.*"):
        refuse([Finding("meta", "a.b", "lost")])
        (thread := threading.Thread(target=other)).start()
        thread.join()
    assert len(errors) == 1


def test_the_environment_may_name_them(monkeypatch):
    monkeypatch.setenv("LOADGUARD_ALLOW", " 1.weight, 1.bias\r\n")
    assert without_head()(X).isfinite().all()


@pytest.mark.parametrize("patterns", [(), (["a"],)])
def test_it_takes_strings(patterns):
    with pytest.raises(TypeError, match="one or more strings"), loadguard.allow(*patterns):
        pass
