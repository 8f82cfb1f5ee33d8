"""The invariants of the key router, on generated names."""

import sys

from hypothesis import given
from hypothesis import strategies as st

from loadguard.core.keys import rematch, route
from tests.strategies import KEY_EXAMPLES, WRAPPERS, names, segments, trees, wrapper_prefixes

ANY_WORDS = segments | st.sampled_from(WRAPPERS)
LEVELS = st.lists(st.tuples(st.just("") | segments, segments), max_size=2)


def legacy(key):
    return key.replace("gamma", "weight").replace("beta", "bias")


@st.composite
def models_and_keys(draw):
    """A model's names, and keys that are its names as they are, wrapped, shifted or renamed, among strangers."""
    model, prefix = draw(trees(ANY_WORDS, 8)), draw(st.just("") | segments)
    forms = [
        str,
        legacy,
        lambda n: draw(wrapper_prefixes) + n,
        lambda n: f"{prefix}.{n}",
        lambda n: n.split(".", 1)[-1],
    ]
    keys = [form(name) for name in model for form in draw(st.lists(st.sampled_from(forms), max_size=2))]
    return model, list(dict.fromkeys([*keys, *draw(st.lists(names(ANY_WORDS), max_size=2))])), prefix


@KEY_EXAMPLES
@given(models_and_keys(), st.sampled_from([str, legacy]), LEVELS, st.randoms(use_true_random=False))
def test_no_two_keys_reach_one_tensor_whatever_their_order(case, rename, levels, random):
    model, keys, prefix = case
    routes = route(keys, model, rename, prefix, lambda: levels)
    assert set(routes) <= set(keys)
    assert set(routes.values()) <= set(model)
    # Only the library's own renaming may merge keys, as it does for the experts that it fuses.
    assert len(set(routes.values())) == len({(name, rename(key)) for key, name in routes.items()})
    assert rename is not str or len(set(routes.values())) == len(routes)
    random.shuffle(keys)
    assert route(keys, model, rename, prefix, lambda: levels) == routes


@KEY_EXAMPLES
@given(models_and_keys(), st.sampled_from([str, legacy]), LEVELS)
def test_a_key_that_names_a_tensor_stays_with_it(case, rename, levels):
    model, others, prefix = case
    strangers = [key for key in others if not prefix]  # with a prefix, enough of them would make it a head's checkpoint
    routes = route(list(dict.fromkeys([*model, *strangers])), model, rename, prefix, lambda: levels)
    assert routes == {name: name for name in model}


@KEY_EXAMPLES
@given(trees(), wrapper_prefixes, st.data())
def test_wrappers_at_any_depth_come_off(model, outer, data):
    def wrapped(name):
        *path, leaf = name.split(".")
        return outer + "".join(f"{step}.{data.draw(wrapper_prefixes)}" for step in path) + leaf

    keys = {wrapped(name): name for name in model}
    assert route(list(keys), model, str, "", list) == keys
    assert rematch(keys.keys() - set(model), set(model) - set(keys), set(model) & set(keys)).items() <= keys.items()


@KEY_EXAMPLES
@given(st.sets(names(ANY_WORDS, 3), max_size=8), st.sets(names(ANY_WORDS, 3), max_size=8), LEVELS)
def test_rematch_pairs_one_to_one_and_only_by_wrappers_and_levels(strays, vacant, levels):
    vacant |= {f"module.{key}" for key in sorted(strays)[::2]}
    pairs = rematch(strays, vacant, (), levels)
    assert len(set(pairs.values())) == len(pairs)
    optional = {*WRAPPERS, *(segment for _, segment in levels)}
    for key, name in pairs.items():
        assert key in strays and name in vacant
        assert [s for s in key.split(".") if s not in optional] == [s for s in name.split(".") if s not in optional]


def test_the_work_for_a_stray_key_grows_with_its_length():
    def characters_joined(dots):
        joins = []
        sys.setprofile(lambda _, event, function: event == "c_call" and joins.append(function.__name__ == "join"))
        try:
            rematch(["a." * dots + "b"], ["pooler.bias"], ["x"], [("", "bert"), ("bert", "encoder")])
        finally:
            sys.setprofile(None)
        return sum(joins)

    assert characters_joined(2000) == characters_joined(200)
