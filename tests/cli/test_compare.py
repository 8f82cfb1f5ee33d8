"""Comparing fingerprints. A tensor's value is written as a word, which stands for its digest."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from loadguard.cli.fingerprint import Entry, Fingerprint
from loadguard.cli.fingerprint.compare import compare


def fingerprint(values, ties=(), computed=()):
    tensors = {
        name: Entry("non-persistent buffer" if name in computed else "parameter", (4,), "float32", value)
        for name, value in values.items()
    }
    return Fingerprint("model", {}, tensors, [list(names) for names in ties])


def differences(old, new):
    old, new = (fingerprint(each) if isinstance(each, dict) else each for each in (old, new))
    return {finding.name: finding.kind for finding in compare(old, new).differences}


def layers(pattern, parts):
    return {pattern.format(layer, part): f"{layer}-{role}" for layer in range(3) for role, part in enumerate(parts)}


def traded(values, first, second):
    return values | {first: values[second], second: values[first]}


OLD = layers("text_model.layer.{}.{}.weight", ["query", "key", "value"])
RENAMES = {
    "same names": OLD,
    "prefix dropped": layers("layer.{}.{}.weight", ["query", "key", "value"]),
    "prefix changed": layers("model.text.layer.{}.{}.weight", ["query", "key", "value"]),
    "every part": layers("blocks.{}.attention.{}.kernel", ["q_proj", "k_proj", "v_proj"]),
}


@pytest.mark.parametrize("new", RENAMES.values(), ids=RENAMES)
def test_a_rename_is_no_difference(new):
    assert differences(OLD, new) == {}


@given(st.sampled_from(list(RENAMES.values())), st.data())
def test_tensors_that_traded_places_are_named_even_when_renamed(new, data):
    first, second = data.draw(st.lists(st.sampled_from(list(new)), min_size=2, max_size=2, unique=True))
    assert differences(OLD, traded(new, first, second)) == {first: "moved", second: "moved"}


@given(st.sampled_from(list(RENAMES.values())), st.data())
def test_a_changed_tensor_is_named_even_when_renamed(new, data):
    name = data.draw(st.sampled_from(list(new)))
    assert differences(OLD, new | {name: "other"}) == {name: "changed"}


def test_renumbering_is_a_rename():
    assert differences({"a.1.w": "x", "a.2.w": "y", "a.3.w": "z"}, {"b.0.w": "x", "b.1.w": "y", "b.2.w": "z"}) == {}


def test_a_name_may_pass_to_another_tensor_in_a_rename():
    old = {"pooler.dense.weight": "x", "mlp.fc.weight": "y"}
    assert differences(old, {"pooler.proj.weight": "x", "mlp.dense.weight": "y"}) == {}


def test_equal_values_do_not_stand_in_for_a_lost_tensor():
    assert differences({"a.w": "ones", "b.w": "ones"}, {"a.w": "ones"}) == {"b.w": "missing"}
    assert differences({"a.w": "ones"}, {"a.w": "ones", "b.w": "ones"}) == {"b.w": "new"}


def test_a_rename_stays_inside_its_component():
    assert differences({"unet/a": "x", "vae/b": "y"}, {"unet/c": "y", "vae/d": "x"}).keys() >= {"unet/a", "vae/b"}


def test_drawn_tensors_are_not_compared_but_a_tensor_may_not_become_one():
    assert differences({"head.weight": None}, {"head.weight": None}) == {}
    assert differences({"head.w": None}, {"classifier.kernel": None}) == {}
    assert differences({"head.weight": "x"}, {"head.weight": None}) == {"head.weight": "drawn"}
    assert differences({"old.head.weight": "x"}, {"head.weight": None}) == {"head.weight": "drawn"}


def test_a_computed_tensor_may_come_and_go_but_not_change():
    old = fingerprint({"w": "x", "old.ids": "i", "cache": "c"}, computed=["old.ids", "cache"])
    assert differences(old, fingerprint({"w": "x", "ids": "i"}, computed=["ids"])) == {}
    assert differences(old, fingerprint({"w": "x", "ids": "j"}, computed=["ids"])) == {"ids": "changed"}


def test_a_table_that_is_now_computed_may_be_flattened():
    old = fingerprint({"self.index": "i"})
    old.tensors["self.index"] = Entry("buffer", (2, 2), "float32", "i")
    assert differences(old, fingerprint({"bias.index": "i"}, computed=["bias.index"])) == {}


def test_ties():
    values = {"embed": "x", "head": "x"}
    tied = fingerprint(values, ties=[["embed", "head"]])
    assert differences(tied, values) == {"head": "untied"}
    assert differences(values, tied) == {"head": "tied"}
    assert differences(tied, {"embed": "x"}) == {}
    assert differences(tied, fingerprint({"m.embed": "x", "out": "x"}, ties=[["m.embed", "out"]])) == {}


@pytest.mark.parametrize(("field", "value"), [("shape", (2, 2)), ("dtype", "int32")])
def test_the_same_bytes_in_another_form_differ(field, value):
    new = fingerprint({"w": "x"})
    new.tensors["w"] = new.tensors["w"]._replace(**{field: value})
    assert differences({"w": "x"}, new) == {"w": field}


def test_a_computed_tensor_that_was_renamed_beyond_recognition_may_not_change_either():
    def tables(**values):
        return fingerprint(values, computed=values)

    assert differences(tables(a="x", b="x"), tables(c="x")) == {}
    assert differences(tables(a="x"), tables(c="x", d="x")) == {}
    assert differences(tables(a="x"), tables(c="y")) == {"c": "changed"}
    assert differences(tables(a="x", b="x"), tables(c="x", d="y")) == {"d": "changed"}
    assert differences(tables(a="x", b="y"), tables(c="x", d="x")) == {"d": "changed"}
