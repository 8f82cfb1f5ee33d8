"""One small case for each kind of fault that the conformance sweep has found."""

import importlib.util
import logging

import pytest

torch = pytest.importorskip("torch")
pytest.importorskip("transformers")

from loadguard.reproductions import tiny  # noqa: E402


def test_a_renaming_that_misfires_is_reported_only_where_stock_loses_the_tensor(guarded, stock, tmp_path, caplog):
    pytest.importorskip("transformers.core_model_loading")

    class Model(tiny.custom_base()):
        def __init__(self, config):
            super().__init__(config)
            self.norm = torch.nn.Linear(2, 2)
            self.head = torch.nn.Linear(2, 2)
            self.post_init()

    eager = tiny.saved(Model, tmp_path)
    misfiring = {r"^norm\.": "inner_norm."}
    with stock():
        stock_is_right = torch.equal(Model.from_pretrained(tmp_path, key_mapping=misfiring).norm.bias, eager.norm.bias)
    with caplog.at_level(logging.INFO, "loadguard"):
        tiny.require_same(Model.from_pretrained(tmp_path, key_mapping=misfiring), eager)
    assert any(record.name == "loadguard" for record in caplog.records) != stock_is_right


def test_a_refilled_buffer_assigned_to_another_module_behaves_as_in_stock(guarded, stock, tmp_path):
    if not hasattr(torch.nn, "Buffer"):
        pytest.skip("needs nn.Buffer")

    class Model(tiny.custom_base()):
        def __init__(self, config):
            super().__init__(config)
            self.head = torch.nn.Linear(2, 2)
            self.steps = torch.nn.Buffer(torch.arange(4.0), persistent=False)
            self.post_init()

        def _init_weights(self, module):
            if module is self:
                self.steps.copy_(torch.arange(4.0))

    def buffers_of_a_borrower():
        borrower = torch.nn.Module()
        borrower.steps = Model.from_pretrained(tmp_path).steps
        assert borrower.steps.tolist() == [0, 1, 2, 3]
        return list(borrower._buffers)

    tiny.saved(Model, tmp_path)
    with stock():
        expected = buffers_of_a_borrower()
    assert buffers_of_a_borrower() == expected


@pytest.mark.filterwarnings("ignore:.*weight_norm.* is deprecated")
def test_old_weight_norm_keys_are_reported_only_where_stock_loses_them(guarded, stock, tmp_path, caplog):
    if importlib.util.find_spec("transformers.core_model_loading"):
        pytest.skip("concerns the renaming of transformers 4")

    class Model(tiny.custom_base()):
        def __init__(self, config):
            super().__init__(config)
            self.conv = torch.nn.utils.weight_norm(torch.nn.Conv1d(2, 2, 1))
            self.post_init()

    eager = tiny.saved(Model, tmp_path)
    with stock():
        stock_is_right = torch.equal(Model.from_pretrained(tmp_path).conv.weight_v, eager.conv.weight_v)
    with caplog.at_level(logging.INFO, "loadguard"):
        assert torch.equal(Model.from_pretrained(tmp_path).conv.weight_v, eager.conv.weight_v)
    assert any(record.name == "loadguard" for record in caplog.records) != stock_is_right


@pytest.mark.parametrize("low_cpu_mem_usage", [False, True])
def test_the_head_of_an_inner_model_is_tied_again(guarded, tmp_path, low_cpu_mem_usage):
    from transformers import GPT2Config, GPT2LMHeadModel

    class Model(tiny.custom_base()):
        def __init__(self, config):
            super().__init__(config)
            self.speaker = GPT2LMHeadModel(GPT2Config(vocab_size=9, n_positions=4, n_embd=4, n_layer=1, n_head=1))
            self.post_init()

    eager = tiny.saved(Model, tmp_path)
    tiny.require_same(Model.from_pretrained(tmp_path, low_cpu_mem_usage=low_cpu_mem_usage), eager)


def test_a_module_held_under_two_names_needs_no_repair(guarded, caplog):
    def build():
        layer = torch.nn.Linear(2, 2)
        return torch.nn.Sequential(layer, layer)

    eager = build()
    with torch.device("meta"):
        model = build()
    with caplog.at_level(logging.INFO, "loadguard"):
        model.load_state_dict(eager.state_dict(), assign=True)
    tiny.require_same(model, eager)
    assert not caplog.records


def test_an_adapter_loads_into_a_model_whose_wrapper_is_not_in_its_keys(guarded, caplog):
    peft = pytest.importorskip("peft", minversion="0.22")
    from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import apply_activation_checkpointing

    def build():
        config = peft.LoraConfig(target_modules=["0"], init_lora_weights=False)
        return peft.get_peft_model(torch.nn.Sequential(torch.nn.Linear(2, 2)), config)

    trained, model = build(), build()
    apply_activation_checkpointing(model, check_fn=lambda module: isinstance(module, torch.nn.Sequential))
    with caplog.at_level(logging.INFO, "loadguard"):
        result = peft.set_peft_model_state_dict(model, peft.get_peft_model_state_dict(trained))
    assert not result.unexpected_keys and not caplog.records
    key = "base_model.model.0.lora_A.default.weight"
    assert torch.equal(model.state_dict()[key], trained.state_dict()[key])


def test_a_meta_model_whose_wrapper_is_not_in_its_keys_is_filled(guarded):
    from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

    def build():
        return torch.nn.Sequential(checkpoint_wrapper(torch.nn.Linear(2, 2)))

    eager = build()
    with torch.device("meta"):
        model = build()
    model.load_state_dict(eager.state_dict(), strict=False)
    tiny.require_same(model, eager)


def test_a_module_that_lists_its_own_weights_loads(guarded, tmp_path):
    class Model(tiny.custom_base()):
        def __init__(self, config):
            super().__init__(config)
            self.lstm = torch.nn.LSTM(2, 2)
            self.post_init()

    eager, inputs = tiny.saved(Model, tmp_path), torch.ones(3, 2)
    model = Model.from_pretrained(tmp_path)
    assert torch.equal(model.lstm(inputs)[0], eager.lstm(inputs)[0])
    tiny.require_same(model, eager)
