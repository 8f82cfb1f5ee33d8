"""An adapter comes back as it was saved, or is not saved."""

import copy

import pytest

import loadguard
from tests.patches.saving.helpers import contents, llama, lora, partition, tiny, to_meta, torch, transformers

peft = pytest.importorskip("peft")
pytestmark = pytest.mark.usefixtures("guarded")
IDS = torch.tensor([[3, 9, 4, 17]])


def adapted_layer(model):
    return next(module for module in model.modules() if hasattr(module, "lora_A"))


@pytest.fixture
def load_base(tmp_path):
    """Each call draws another pooler and classifier."""
    config = transformers.BertConfig(**tiny.SMALL, vocab_size=32, max_position_embeddings=8)
    tiny.trained(transformers.BertForMaskedLM(config)).save_pretrained(tmp_path / "base")
    return lambda: transformers.BertForSequenceClassification.from_pretrained(str(tmp_path / "base"))


def test_an_empty_adapter_is_refused_and_nothing_is_written(tmp_path):
    with pytest.raises(loadguard.LoadError, match=r"default: .*would be empty"):
        lora(llama()).save_pretrained(str(tmp_path / "adapter"), state_dict=llama().state_dict())
    assert not contents(tmp_path)


@pytest.mark.parametrize("empty", [to_meta, partition])
def test_only_the_adapters_own_tensors_need_values(empty, tmp_path):
    model = lora(llama())
    empty(adapted_layer(model).base_layer)
    model.save_pretrained(str(tmp_path))
    before = contents(tmp_path)
    empty(adapted_layer(model).lora_A["default"])
    with pytest.raises(loadguard.LoadError, match=r"lora_A\.weight"):
        model.save_pretrained(str(tmp_path))
    assert contents(tmp_path) == before


def test_the_empty_state_dict_that_trainer_saves_under_zero_3_is_accepted(tmp_path):
    model = lora(llama())
    partition(adapted_layer(model).base_layer)
    model.save_pretrained(str(tmp_path), state_dict={})
    assert "adapter_config.json" in contents(tmp_path)


def test_an_offloaded_adapter_is_saved_with_its_values(tmp_path):
    model = lora(llama())
    copy.deepcopy(model).save_pretrained(str(tmp_path / "eager"))
    pytest.importorskip("accelerate").cpu_offload(model, torch.device("cpu"))
    model.save_pretrained(str(tmp_path / "offloaded"))
    assert contents(tmp_path / "offloaded") == contents(tmp_path / "eager")


def test_the_state_dict_is_taken_once(tmp_path):
    model, calls = lora(llama()), []
    model._register_state_dict_hook(lambda *args: calls.append(1))
    model.save_pretrained(str(tmp_path))
    assert len(calls) == 1


@pytest.mark.parametrize(
    "options",
    [
        {"task_type": "SEQ_CLS", "target_modules": ["query"]},
        {"task_type": "SEQ_CLS", "target_modules": ["query", "pooler.dense"]},
        {"target_modules": ["query"]},
    ],
    ids=["pooler", "adapted pooler", "pooler and head"],
)
def test_layers_that_the_load_drew_are_saved_and_load_without_loadguard(options, load_base, tmp_path, stock):
    model = lora(load_base(), **options)
    model.save_pretrained(str(tmp_path / "adapter"))

    def reloaded():
        return peft.PeftModel.from_pretrained(load_base(), str(tmp_path / "adapter")).eval()(input_ids=IDS).logits

    torch.testing.assert_close(reloaded(), model(input_ids=IDS).logits)
    with stock():
        torch.testing.assert_close(reloaded(), model(input_ids=IDS).logits)


def test_an_adapter_that_transformers_holds_is_saved_with_the_drawn_layers(load_base, tmp_path):
    model, again = load_base(), load_base()
    model.add_adapter(peft.LoraConfig(r=2, target_modules=["query"], init_lora_weights=False))
    model.save_pretrained(tmp_path / "adapter")
    again.load_adapter(str(tmp_path / "adapter"))
    torch.testing.assert_close(again.eval()(IDS).logits, model.eval()(IDS).logits)


def test_a_drawn_layer_that_would_not_load_back_is_refused(load_base, tmp_path):
    model = lora(load_base(), task_type="SEQ_CLS", target_modules=["pooler.dense"])
    model.merge_adapter()
    with pytest.raises(loadguard.LoadError, match=r"pooler\.dense\.weight.*merged into it"):
        model.save_pretrained(str(tmp_path / "adapter"))


def test_a_head_in_modules_to_save_is_saved_as_by_stock(tmp_path, stock):
    llama(pad_token_id=0).save_pretrained(tmp_path / "base")
    model = lora(
        transformers.LlamaForSequenceClassification.from_pretrained(str(tmp_path / "base")), task_type="SEQ_CLS"
    )
    model.save_pretrained(str(tmp_path / "guarded"))
    with stock():
        model.save_pretrained(str(tmp_path / "stock"))
    assert contents(tmp_path / "guarded") == contents(tmp_path / "stock")
