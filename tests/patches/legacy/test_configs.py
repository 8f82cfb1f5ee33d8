"""Old code reads its config as on version 4. The same assertions hold there, which makes those stacks the oracle."""

import json
import logging
import pickle

import pytest

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

pytestmark = pytest.mark.usefixtures("guarded")
IS_5 = not transformers.__version__.startswith("4.")

OLD = """
from torch import nn
from transformers import PretrainedConfig, PreTrainedModel

class Config(PretrainedConfig):
    model_type = "old"

    def __init__(self, rope_theta=10000.0, rope_scaling=None, **kwargs):
        super().__init__(**kwargs)
        self.rope_theta = rope_theta
        self.rope_scaling = rope_scaling
        assert self.rope_scaling is None or len(self.rope_scaling) == 2

class Child(Config):
    model_type = "child"

class Model(PreTrainedModel):
    config_class = Config

    def __init__(self, config):
        super().__init__(config)
        self.frozen, self.head = nn.Linear(2, 2).requires_grad_(False), nn.Linear(2, 2)
        self.rope = getattr(config, "rope_theta", 10000.0), config.rope_scaling
        self.post_init()

    def forward(self):
        return self.config.is_decoder, self.config.temperature
"""


def test_a_library_config_shows_old_code_its_theta_and_everyone_else_nothing_new(imported, stock):
    def view():
        config = transformers.LlamaConfig(rope_theta=1e6)
        listed = {name: repr(getattr(config, name))[:20] for name in dir(config) if name[0] != "_"}
        return listed, getattr(config, "rope_theta", None), getattr(config, "is_decoder", None), config.to_dict()

    assert imported(OLD).Model(transformers.LlamaConfig(rope_theta=1e6)).rope == (1e6, None)
    guarded = view()
    with stock():
        assert view() == guarded


@pytest.mark.parametrize("scaling", [None, {"type": "linear", "factor": 2.0}])
def test_settings_survive_saving_and_loading(imported, tmp_path, scaling):
    old = imported(OLD)
    model = old.Model(
        old.Config(rope_theta=5.0, rope_scaling=scaling and dict(scaling), temperature=0.25, do_sample=True)
    )
    model.save_pretrained(tmp_path / "saved")
    assert json.loads((tmp_path / "saved/config.json").read_text()).get("rope_scaling") == scaling
    for each in (model, old.Model.from_pretrained(tmp_path / "saved")):
        assert each.rope == (5.0, scaling)
        assert each() == (False, 0.25)


def test_a_config_inherits_the_constructor_of_its_parent(imported):
    assert imported(OLD).Child().rope_theta == 10000.0


def test_what_the_constructor_froze_stays_frozen(imported, tmp_path):
    old = imported(OLD)
    old.Model(old.Config()).save_pretrained(tmp_path / "saved")
    model = old.Model.from_pretrained(tmp_path / "saved")
    assert [parameter.requires_grad for parameter in model.parameters()] == [False, False, True, True]


def test_a_pickle_has_no_name_of_ours(imported):
    old = imported(OLD)
    model = old.Model(old.Config(rope_scaling={"type": "linear", "factor": 2.0}))
    assert b"loadguard" not in pickle.dumps(model)
    assert pickle.loads(pickle.dumps(model))() == (False, 1.0)


@pytest.mark.skipif(not IS_5, reason="nothing has to be supplied")
def test_one_log_line_names_what_was_supplied(imported, caplog):
    old = imported(f"from transformers.onnx import OnnxConfig\n{OLD}")
    with caplog.at_level(logging.INFO, "loadguard"):
        old.Model(old.Config()), old.Model(old.Config())
    (record,) = (record for record in caplog.records if record.name == "loadguard")
    assert {repair.name for repair in record.repairs} == {"OnnxConfig", "is_decoder", "temperature"}


@pytest.mark.skipif(not IS_5, reason="the code is for version 5")
@pytest.mark.parametrize("theta", ['config.rope_parameters["rope_theta"]', 'config.rope_scaling["rope_theta"]'])
def test_code_for_version_5_sees_no_change(imported, stock, theta):
    source = f"""
    import transformers

    class Model(transformers.PreTrainedModel):
        def __init__(self, config):
            super().__init__(config)
            self.seen = {theta}, config.rope_scaling, hasattr(config, "is_decoder"), hasattr(self, "get_head_mask")
    """
    imported(OLD).Model(transformers.LlamaConfig())
    guarded = imported(source).Model(transformers.LlamaConfig()).seen
    with stock():
        assert imported(source).Model(transformers.LlamaConfig()).seen == guarded
