"""Settings survive a change of generation. The dicts are as the other generation writes them."""

import copy
import math

import pytest

from loadguard import LoadError

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

from loadguard.reproductions import tiny  # noqa: E402

pytestmark = pytest.mark.usefixtures("guarded")
IS_4 = transformers.__version__.startswith("4.")
on_4, on_5 = (pytest.mark.skipif(is_other, reason="it is for the other generation") for is_other in (not IS_4, IS_4))
ROPE = {"rope_type": "default", "rope_theta": 12345.0}
LAYERS = {"full_attention": ROPE, "sliding_attention": {**ROPE, "rope_theta": 678.0}}


def config_of(name, saved):
    if not hasattr(transformers, f"{name}Config"):
        pytest.skip(f"this version has no {name}")
    return getattr(transformers, f"{name}Config").from_dict(copy.deepcopy(saved))


@on_4
@pytest.mark.parametrize(
    ("name", "saved", "expected"),
    [
        ("Llama", {"rope_parameters": ROPE}, {"rope_theta": 12345, "rope_scaling": None}),
        ("Llama", {"rope_parameters": ROPE, "rope_theta": 7.0}, {"rope_theta": 7}),
        (
            "GPTNeoX",
            {"rope_parameters": {**ROPE, "partial_rotary_factor": 0.5}},
            {"rotary_emb_base": 12345, "rotary_pct": 0.5},
        ),
        ("Gemma3Text", {"rope_parameters": LAYERS}, {"rope_theta": 12345, "rope_local_base_freq": 678}),
        (
            "ModernBert",
            {"rope_parameters": LAYERS, "layer_types": ["full_attention", "sliding_attention"] * 11},
            {"global_rope_theta": 12345, "local_rope_theta": 678, "global_attn_every_n_layers": 2},
        ),
        ("Mamba2", {"time_step_limit": [0.0, {"__float__": "Infinity"}]}, {"time_step_limit": [0, math.inf]}),
        ("T5", {"scale_decoder_outputs": False, "tie_word_embeddings": True}, {"tie_word_embeddings": False}),
    ],
)
def test_version_4_finds_them_under_its_own_names(name, saved, expected):
    config = config_of(name, saved)
    assert {key: getattr(config, key) for key in expected} == expected


@on_4
def test_a_scaled_rope_in_an_inner_config_gives_the_eager_model():
    text = {**tiny.SMALL, "model_type": "llama", "vocab_size": 32}
    rope = {**ROPE, "rope_type": "linear", "factor": 4.0}
    config = config_of("Llava", {"text_config": {**text, "rope_parameters": rope}}).text_config
    eager = transformers.LlamaConfig(**text, rope_theta=12345.0, rope_scaling={"type": "linear", "factor": 4.0})
    torch.manual_seed(0)
    model = transformers.LlamaModel(config)
    torch.manual_seed(0)
    expected = transformers.LlamaModel(eager)
    ids = torch.arange(8)[None]
    assert torch.equal(model(ids)[0], expected(ids)[0])


@on_4
def test_what_version_4_cannot_express_is_refused():
    with pytest.raises(LoadError, match="rope_parameters: rotary settings"):
        config_of("Llama", {"rope_parameters": LAYERS})


@on_4
def test_a_head_that_version_5_ties_without_scaling_is_tied(tmp_path):
    config = transformers.T5Config(vocab_size=8, d_model=4, d_kv=2, d_ff=4, num_layers=1, scale_decoder_outputs=False)
    transformers.T5ForConditionalGeneration(config).save_pretrained(tmp_path)
    model = transformers.T5ForConditionalGeneration.from_pretrained(tmp_path)
    assert model.lm_head.weight is model.shared.weight and not model.config.tie_word_embeddings


@on_5
@pytest.mark.parametrize(
    ("name", "saved", "thetas"),
    [
        ("Olmo3", {"rope_theta": 12345.0}, {12345}),
        ("Dbrx", {"attn_config": {"rope_theta": 12345.0}}, {12345}),
        ("Gemma3Text", {"rope_theta": 12345.0}, {12345, 10000}),
    ],
)
def test_version_5_keeps_the_theta_of_every_layer(name, saved, thetas):
    rope = config_of(name, {**saved, "transformers_version": "4.57.6"}).rope_parameters
    assert {entry["rope_theta"] for entry in ([rope] if "rope_theta" in rope else rope.values())} == thetas


def test_a_config_of_this_generation_is_what_it_is_without_us(stock):
    saved = transformers.LlamaConfig(rope_theta=12345.0).to_diff_dict()
    with stock():
        expected = config_of("Llama", saved).to_dict()
    assert config_of("Llama", saved).to_dict() == expected
