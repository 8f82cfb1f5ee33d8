"""Smaller versions of a default configuration, by the names that sizes usually have."""

import copy
import re

_LAYERS = re.compile(r"(.*_)?(layers|n_layer|depth|num_blocks)")
_EXPERTS = re.compile(r"(.*_)?(num|n)_(local_|routed_)?experts(_per_tok)?")
_HEADS = re.compile(r"(.*_)?(heads|n_head)")
_VOCABULARY = re.compile(r".*vocab_size.*")
_WIDTHS = re.compile(r".*(hidden_size|intermediate_size|_dim|d_model|n_embd|d_ff|d_inner|d_kv|_rank|_width).*")
_TOKEN = re.compile(r".*(token_id|token_index|pad_index|padding_idx)")

_DEPTH = 4
_TOKENS = 512
_NARROWER = 16


def shallow(settings):
    """The changes that leave few layers and experts. Every width stays."""
    changes = {}
    for key, value in settings.items():
        if type(value) is int and value > _DEPTH and _LAYERS.fullmatch(key):
            changes[key] = _DEPTH
            per_layer = {k: v for k, v in settings.items() if isinstance(v, (list, tuple)) and len(v) == value}
            # The last layer is often of another kind than the first ones.
            changes |= {k: v[: _DEPTH - 1] + v[-1:] for k, v in per_layer.items()}
        elif type(value) is int and value > 8 and _EXPERTS.fullmatch(key):
            changes[key] = 8
    return changes


def narrow(settings):
    """The changes that make a model small enough to write to disk."""
    changes = {}
    for key, value in settings.items():
        if type(value) is not int:
            continue
        if _VOCABULARY.fullmatch(key):
            changes[key] = min(value, _TOKENS)
        elif _TOKEN.fullmatch(key):
            changes[key] = min(value, _TOKENS - 1)
        elif _WIDTHS.fullmatch(key) and value >= 64 and value % _NARROWER == 0:
            changes[key] = value // _NARROWER
    return changes


def one_head(settings):
    """For a narrow width that the number of heads does not divide."""
    return {key: 1 for key, value in settings.items() if type(value) is int and _HEADS.fullmatch(key)}


def combined(settings, steps):
    return {key: value for step in steps for key, value in step(settings).items()}


def changed_config(config, steps):
    """A copy of a transformers config with the changes made in it and in each config that it holds."""
    config = copy.deepcopy(config)
    pending = [config]
    while pending:
        settings = vars(pending.pop())
        settings.update(combined(settings, steps))
        pending += [value for value in settings.values() if hasattr(value, "model_type")]
    return config
