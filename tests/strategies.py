"""Generated names and module trees: dotless, deep, numeric, non-ASCII, and with prefixes that collide."""

import sys

from hypothesis import settings
from hypothesis import strategies as st

KEY_EXAMPLES = settings(max_examples=settings().max_examples * 10 // 3)  # 200 in the default profile
WRAPPERS = ["module", "_orig_mod", "_fsdp_wrapped_module", "_checkpoint_wrapped_module"]
# What the libraries rename, strip or match by its beginning.
LOADED_WORDS = ["gamma", "beta", "weight_g", "weight_v", "LayerNorm", "clip", "text_model", "model", "weight", "bias"]

_text = st.text(st.characters(categories=["Ll", "Lu", "Lo", "Nd"], include_characters="_-"), min_size=1, max_size=6)
_loaded = st.sampled_from(LOADED_WORDS)
segments = st.one_of(
    _text,
    st.integers(0, 12).map(str),
    _loaded,
    st.builds("{}{}".format, _loaded, _text),
    st.builds("{}_{}".format, _text, _loaded),
)


def names(words=segments, max_depth=6):
    return st.lists(words, min_size=1, max_size=max_depth).map(".".join)


def trees(words=segments, max_size=5):
    """Names of which none leads through another, many of them siblings or alike in their beginning."""
    leaves = st.dictionaries(words, st.none(), min_size=1, max_size=2)
    nested = st.recursive(leaves, lambda inner: st.dictionaries(words, st.none() | inner, min_size=1, max_size=3))
    deep = st.lists(names(words), max_size=2)
    return st.builds(lambda tree, more: _without_clashes([*_flattened(tree), *more])[:max_size], nested, deep)


def _flattened(tree):
    return [
        key + (f".{rest}" if rest else "")
        for key, inner in tree.items()
        for rest in (_flattened(inner) if inner else [""])
    ]


def _without_clashes(candidates):
    kept = []
    for name in candidates:
        if not any(f"{name}.".startswith(f"{other}.") or other.startswith(f"{name}.") for other in kept):
            kept.append(name)
    return kept


wrapper_prefixes = st.lists(st.sampled_from(WRAPPERS), max_size=2).map(lambda parts: "".join(f"{p}." for p in parts))


def is_sortable(keys):
    """Early releases of transformers 5 crash, with and without loadguard, on a number beside a word."""
    core = sys.modules.get("transformers.core_model_loading")
    try:
        sorted(keys, key=getattr(core, "dot_natural_key", str))
    except (TypeError, ValueError):
        return False
    return True
