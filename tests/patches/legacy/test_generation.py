"""Generation with an old cache gives the tokens of generation without one."""

import pytest

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

from loadguard.reproductions import tiny  # noqa: E402

pytestmark = pytest.mark.usefixtures("guarded")
IS_5 = not transformers.__version__.startswith("4.")

OLD = """
import torch
from torch import nn
from transformers import DynamicCache, PretrainedConfig, PreTrainedModel
from transformers.modeling_outputs import CausalLMOutputWithPast

class Config(PretrainedConfig):
    model_type = "old"
    vocab_size, num_hidden_layers = 32, 1

class Model(PreTrainedModel):
    config_class = Config

    def __init__(self, config):
        super().__init__(config)
        self.words, self.places, self.head = nn.Embedding(32, 8), nn.Embedding(32, 8), nn.Linear(8, 32, bias=False)
        self.lengths = []
        self.post_init()

    def get_input_embeddings(self):
        return self.words

    def get_output_embeddings(self):
        return self.head

    def prepare_inputs_for_generation(self, input_ids, past_key_values=None, attention_mask=None, **kwargs):
        past = past_key_values[0][0].shape[2] if past_key_values else 0
        places = (attention_mask.cumsum(-1) - 1).clamp(min=0)
        return dict(input_ids=input_ids[:, past:], position_ids=places[:, past:], attention_mask=attention_mask,
                    past_key_values=past_key_values, use_cache=kwargs.get("use_cache"))

    def forward(self, input_ids, position_ids, attention_mask, past_key_values=None, use_cache=None, **kwargs):
        self.lengths.append(input_ids.shape[1])
        states = (self.words(input_ids) + self.places(position_ids))[:, None]
        {cache}
        visible = torch.ones(states.shape[2], keys.shape[2]).tril(keys.shape[2] - states.shape[2])
        scores = states @ keys.mT - 1e9 * (1 - visible * attention_mask[:, None, None])
        logits = self.head((scores.softmax(-1) @ keys)[:, 0].mul(9).sin())
        return CausalLMOutputWithPast(logits=logits, past_key_values=kept if use_cache else None)

    @staticmethod
    def _reorder_cache(past, beam_idx):
        return tuple(tuple(states[beam_idx] for states in layer) for layer in past)
"""
CACHES = {
    "tuples": "keys = torch.cat([past_key_values[0][0], states], 2) if past_key_values else states; "
    "kept = ((keys, keys),)",
    "methods": "cache = DynamicCache.from_legacy_cache(past_key_values); before = cache.get_usable_length(1); "
    "cache.update(states, states, 0); keys = cache.key_cache[0]; kept = cache.to_legacy_cache(); "
    "assert cache.get_max_length() is None and cache.seen_tokens == before + states.shape[2]",
}
IDS = torch.tensor([[5, 6, 7, 8], [0, 0, 9, 4]])
OPTIONS = {"max_new_tokens": 5, "do_sample": False, "pad_token_id": 0}


@pytest.fixture(params=CACHES)
def model(request, imported):
    old = imported(OLD.format(cache=CACHES[request.param]))
    return tiny.trained(old.Model(old.Config()))


@pytest.mark.parametrize("options", [{}, {"num_beams": 3}])
@pytest.mark.parametrize("ids", [IDS, IDS[:1]])
def test_the_cache_is_used_and_changes_no_token(model, ids, options):
    tokens = model.generate(ids, attention_mask=(ids > 0).long(), **OPTIONS, **options)
    assert model.lengths == [4, 1, 1, 1, 1]
    assert torch.equal(
        tokens, model.generate(ids, attention_mask=(ids > 0).long(), use_cache=False, **OPTIONS, **options)
    )


def test_generation_goes_on_from_the_tuples_that_it_returned(model):
    whole = model.generate(IDS[:1], **OPTIONS | {"max_new_tokens": 10})
    half = model.generate(IDS[:1], return_dict_in_generate=True, **OPTIONS)
    known = {"past_key_values": half.past_key_values, "attention_mask": torch.ones_like(half.sequences)}
    assert torch.equal(model.generate(half.sequences, **known, **OPTIONS), whole)
    assert model.lengths[-5:] == [1] * 5


def test_through_peft(model):
    peft = pytest.importorskip("peft")
    tokens = model.generate(IDS, attention_mask=(IDS > 0).long(), **OPTIONS)
    adapted = peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM", target_modules=["places"]))
    assert torch.equal(adapted.generate(input_ids=IDS, attention_mask=(IDS > 0).long(), **OPTIONS), tokens)


def test_the_head_is_tied_although_the_class_does_not_list_it(model, tmp_path):
    model.config.save_pretrained(tmp_path / "saved")
    tiny.write({k: v for k, v in model.state_dict().items() if "head" not in k}, tmp_path / "saved/model.safetensors")
    loaded = type(model).from_pretrained(tmp_path / "saved")
    assert loaded.head.weight is loaded.words.weight
    assert torch.equal(loaded.head.weight, model.words.weight)


def test_the_librarys_models_and_caches_see_no_change(model, stock):
    llama = tiny.trained(transformers.LlamaForCausalLM(transformers.LlamaConfig(**tiny.TEXT)))

    def view():
        result = llama.generate(IDS, max_new_tokens=3, return_dict_in_generate=True, pad_token_id=0)
        names = ("from_legacy_cache", "seen_tokens", "key_cache", "__getitem__", "get_usable_length")
        cache = result.past_key_values
        return result.sequences.tolist(), [len(layer) for layer in cache], [hasattr(cache, name) for name in names]

    model.generate(IDS[:1], **OPTIONS)
    guarded = view()
    with stock():
        assert view() == guarded


@pytest.mark.skipif(not IS_5, reason="the code is for version 5")
def test_a_class_for_version_5_gets_the_librarys_arguments(imported, stock):
    source = """
    import transformers

    class Model(transformers.LlamaForCausalLM):
        def prepare_inputs_for_generation(self, input_ids, is_first_iteration=False, **kwargs):
            self.seen.append((is_first_iteration, {name: type(value) for name, value in kwargs.items()}))
            return super().prepare_inputs_for_generation(input_ids, is_first_iteration=is_first_iteration, **kwargs)
    """

    def view():
        model = imported(source).Model(transformers.LlamaConfig(**tiny.TEXT))
        model.seen = []
        model.generate(IDS[:1], max_new_tokens=2, min_new_tokens=2)
        return model.seen, type(model).__bases__

    guarded = view()
    with stock():
        assert view() == guarded
