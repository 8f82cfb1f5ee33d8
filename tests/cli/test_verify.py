import json
import shutil
from pathlib import Path

import pytest

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")
safetensors = pytest.importorskip("safetensors.torch")

from tests.cli.checkpoints import edit_json, edit_weights  # noqa: E402

QUERY, KEY = (f"bert.encoder.layer.0.attention.self.{name}.weight" for name in ("query", "key"))


@pytest.fixture
def bert(cli):
    sizes = {"hidden_size": 8, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 16}
    transformers.BertForMaskedLM(transformers.BertConfig(vocab_size=20, **sizes)).save_pretrained("bert")
    return Path("bert")


def findings(outcome):
    return {finding["name"]: finding["kind"] for finding in outcome.json["findings"] if finding["kind"] != "output"}


def test_a_model_matches_its_own_fingerprint(cli, bert):
    assert cli("verify", bert, "--save", "a.json").status == 0
    outcome = cli("verify", bert, "--against", "a.json", "--save", "b.json")
    assert outcome.status == 0 and "the same as the fingerprint" in outcome.out
    assert Path("a.json").read_bytes() == Path("b.json").read_bytes()
    saved = json.loads(Path("a.json").read_text())
    assert saved["tensors"]["bert.embeddings.position_ids"]["kind"] == "non-persistent buffer"
    assert ["bert.embeddings.word_embeddings.weight", "cls.predictions.decoder.weight"] in saved["ties"]


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        (lambda weights: weights[QUERY][0, 0].add_(1e-6), {QUERY: "changed"}),
        (lambda weights: weights.update({QUERY: weights[KEY], KEY: weights[QUERY]}), {QUERY: "moved", KEY: "moved"}),
        (lambda weights: weights.pop(QUERY), {QUERY: "drawn"}),
    ],
)
def test_a_different_load_fails_by_name_and_keeps_the_fingerprint(cli, bert, change, expected):
    cli("verify", bert, "--save", "f.json")
    before = Path("f.json").read_bytes()
    edit_weights(bert / "model.safetensors", change)
    outcome = cli("verify", bert, "--against", "f.json", "--save", "f.json", "--json")
    assert (outcome.status, findings(outcome)) == (1, expected)
    assert Path("f.json").read_bytes() == before


def test_a_fingerprint_with_other_names_passes(cli, bert):
    cli("verify", bert, "--save", "f.json")
    Path("f.json").write_text(Path("f.json").read_text().replace('"bert.', '"bert.model.').replace(".query.", ".q."))
    outcome = cli("verify", bert, "--against", "f.json")
    assert outcome.status == 0 and "tensors renamed, such as bert.model." in outcome.out


def test_a_changed_computed_buffer_fails_by_name(cli):
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
    transformers.LlamaModel(transformers.LlamaConfig(vocab_size=20, **sizes)).save_pretrained("llama")
    assert cli("verify", "llama", "--save", "f.json").status == 0
    transformers.LlamaConfig(vocab_size=20, rope_theta=20000.0, architectures=["LlamaModel"], **sizes).save_pretrained(
        "llama"
    )
    outcome = cli("verify", "llama", "--against", "f.json")
    assert outcome.status == 1 and "rotary_emb.inv_freq" in outcome.out and "weight" not in outcome.out


def test_a_new_head_is_not_compared(cli, bert):
    options = ("verify", bert, "--class", "AutoModelForSequenceClassification")
    assert "classifier.weight" in [note["name"] for note in cli(*options, "--save", "f.json", "--json").json["notes"]]
    tensors = json.loads(Path("f.json").read_text())["tensors"]
    assert tensors["classifier.weight"]["digest"] is None and tensors[QUERY]["digest"]
    assert cli(*options, "--against", "f.json").status == 0


def test_another_dtype_is_a_difference(cli, bert):
    cli("verify", bert, "--save", "f.json")
    outcome = cli("verify", bert, "--against", "f.json", "--dtype", "bfloat16")
    assert outcome.status == 1 and "the dtype was float32 and is bfloat16" in outcome.out


def test_nan_fails_and_nothing_is_saved(cli, bert):
    edit_weights(bert / "model.safetensors", lambda weights: weights[QUERY][0, 0].fill_(float("nan")))
    outcome = cli("verify", bert, "--save", "f.json", "--json")
    assert (outcome.status, list(findings(outcome))) == (1, [QUERY])
    assert not Path("f.json").exists()


def test_says_what_was_repaired(cli, bert):
    def wrap(weights):
        for name in list(weights):
            weights[f"_orig_mod.{name}"] = weights.pop(name)

    cli("verify", bert, "--save", "f.json")
    edit_weights(bert / "model.safetensors", wrap)
    outcome = cli("verify", bert, "--against", "f.json")
    assert outcome.status == 0 and "Repairs:" in outcome.out
    assert cli("verify", bert, "--fail-on-repair").status == 1


def test_a_pickle_is_read_only_when_allowed(cli, bert):
    torch.save(safetensors.load_file(bert / "model.safetensors"), bert / "pytorch_model.bin")
    (bert / "model.safetensors").unlink()
    outcome = cli("verify", bert)
    assert outcome.status == 2 and "pytorch_model.bin is a pickle" in outcome.err and "--allow-pickle" in outcome.err
    assert cli("verify", bert, "--allow-pickle").status == 0


REMOTE_CODE = """
import pathlib, torch, transformers
pathlib.Path("ran").touch()
print("hello from remote code")

class Config(transformers.PretrainedConfig):
    model_type = "brought-along"

class Model(transformers.PreTrainedModel):
    config_class = Config
    def __init__(self, config):
        super().__init__(config)
        self.weight = torch.nn.Parameter(torch.zeros(2))
        self.register_buffer("scale", torch.arange(2.0), persistent=False)
        self.post_init()
"""


@pytest.fixture
def remote(cli, tmp_path, monkeypatch):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    monkeypatch.syspath_prepend(tmp_path / "modules")
    folder = Path("remote")
    folder.mkdir()
    (folder / "brought.py").write_text(REMOTE_CODE)
    auto_map = {"AutoConfig": "brought.Config", "AutoModel": "brought.Model"}
    config = {"model_type": "brought-along", "architectures": ["Model"], "auto_map": auto_map}
    (folder / "config.json").write_text(json.dumps(config))
    safetensors.save_file({"weight": torch.ones(2)}, folder / "model.safetensors", metadata={"format": "pt"})
    return folder


def test_remote_code_runs_only_when_trusted(cli, remote):
    outcome = cli("verify", remote)
    assert outcome.status == 2 and "--trust-remote-code" in outcome.err and not Path("ran").exists()
    outcome = cli("verify", remote, "--trust-remote-code", "--json")
    assert outcome.json["ok"] and outcome.json["tensors"] == 2 and Path("ran").exists()


@pytest.fixture(scope="module")
def saved_pipeline(tmp_path_factory):
    pytest.importorskip("diffusers")
    from loadguard.reproductions import tiny

    folder = tmp_path_factory.mktemp("pipeline")
    tiny.stable_diffusion().save_pretrained(folder)
    return folder


@pytest.fixture
def pipeline(cli, saved_pipeline):
    return shutil.copytree(saved_pipeline, Path("pipeline"))


def test_a_pipelines_tensors_are_named_with_their_component(cli, pipeline):
    assert cli("verify", pipeline, "--save", "f.json").status == 0
    assert cli("verify", pipeline, "--subfolder", "vae", "--save", "vae.json").status == 0
    edit_weights(
        pipeline / "vae/diffusion_pytorch_model.safetensors", lambda weights: weights["quant_conv.bias"].add_(1)
    )
    assert findings(cli("verify", pipeline, "--against", "f.json", "--json")) == {"vae/quant_conv.bias": "changed"}
    outcome = cli("verify", pipeline, "--subfolder", "vae", "--against", "vae.json", "--json")
    assert findings(outcome) == {"quant_conv.bias": "changed"}


def test_a_refused_load_is_a_finding(cli, pipeline):
    weights = pipeline / "vae/diffusion_pytorch_model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-100])
    outcome = cli("verify", pipeline)
    assert outcome.status == 1 and weights.name in outcome.out


def test_a_components_own_code_needs_trust(cli, pipeline):
    (pipeline / "unet/brought.py").write_text(REMOTE_CODE)
    edit_json(pipeline / "model_index.json", unet=["brought", "Model"])
    outcome = cli("verify", pipeline)
    assert outcome.status == 2 and "--trust-remote-code" in outcome.err and not Path("ran").exists()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("./gone/for/good",), "no such folder"),
        ((".",), "found no config.json or model_index.json"),
        (("bert/config.json",), "this is a file, but not of weights"),
        (("bert", "--file", "gone.gguf"), "has no file gone.gguf"),
        (("gone:load",), "no module named gone"),
        (("json:gone",), "json has no function gone"),
        (("os:getcwd",), "expected a torch.nn.Module"),
        (("os:getcwd", "--dtype", "float16"), "the loading options do not apply"),
        (("bert", "--inputs", "gone.json"), "gone.json: No such file"),
        (("bert", "--inputs", "gone.safetensors"), "gone.safetensors"),
        (("bert", "--class", "Nothing"), "has no model class Nothing"),
        (("bert", "--against", "gone.json"), "gone.json: No such file"),
        (("bert", "--against", "bert/config.json"), "not a fingerprint"),
        (("bert", "--save", "bert/config.json"), "exists and is not a fingerprint"),
        (("bert", "--save", "gone/f.json"), "its folder does not exist"),
    ],
)
def test_bad_input_is_named(cli, bert, arguments, message):
    outcome = cli("verify", *arguments)
    assert (outcome.status, outcome.out) == (2, "")
    assert message in outcome.err


def test_a_drawn_weight_fails_unless_it_is_allowed(cli, bert):
    edit_weights(bert / "model.safetensors", lambda weights: weights.pop(QUERY))
    outcome = cli("verify", bert)
    assert outcome.status == 1 and f"--allow {QUERY}" in outcome.out
    assert cli("verify", bert, "--allow", "cls.*").status == 1
    assert cli("verify", bert, "--class", "AutoModelForTokenClassification").status == 1
    assert cli("verify", bert, "--allow", "*.query.*", "--save", "f.json").status == 0
    assert cli("verify", bert, "--allow", "*.query.*", "--against", "f.json").status == 0


def test_a_missing_head_of_the_saved_class_fails_even_if_it_starts_as_ones(cli, bert):
    name = "cls.predictions.transform.LayerNorm.weight"
    edit_weights(bert / "model.safetensors", lambda weights: weights.pop(name))
    assert findings(cli("verify", bert, "--json")) == {name: "drawn"}


def test_a_new_heads_outputs_do_not_depend_on_how_the_library_draws_it(cli, bert):
    options = ("verify", bert, "--class", "AutoModelForSequenceClassification")
    cli(*options, "--save", "f.json")
    edit_json(bert / "config.json", initializer_range=0.5)
    outcome = cli(*options, "--against", "f.json", "--json")
    assert outcome.status == 0 and outcome.json["runs"] == ["forward"]


def test_a_pipelines_tensor_is_allowed_by_its_component(cli, pipeline):
    name = "encoder.layers.0.mlp.fc1.weight"
    edit_weights(
        pipeline / "text_encoder/model.safetensors",
        lambda weights: weights.pop(next(key for key in weights if key.endswith(name))),
    )
    assert cli("verify", pipeline, "--no-run", "--allow", "unet/*.fc1.bias").status == 1
    assert cli("verify", pipeline, "--no-run", "--allow", f"text_encoder/*{name}").status == 0


def test_unused_keys_are_listed_as_text(cli, bert, caplog):
    key = "extra\x1b[2J\rweight"
    edit_weights(bert / "model.safetensors", lambda weights: weights.update({key: torch.ones(1)}))
    edit_json(bert / "config.json", model_type="bert\x1b]0;title\x07")
    transformers.logging.get_logger().addHandler(caplog.handler)
    try:
        outcome = cli("verify", bert)
    finally:
        transformers.logging.get_logger().removeHandler(caplog.handler)
    logged = "".join(caplog.messages)
    assert outcome.status == 0 and "extra\\x1b[2J\\rweight: in the checkpoint, but not used" in outcome.out
    assert "\\x1b" in logged and "\x1b" not in outcome.out + outcome.err + logged


def test_format_1_holds_tensors_alone_and_can_be_saved_anew(cli, bert):
    edit_weights(bert / "model.safetensors", lambda weights: weights.pop(QUERY))
    cli("verify", bert, "--allow", QUERY, "--save", "f.json")
    old = json.loads(Path("f.json").read_text())
    Path("f.json").write_text(json.dumps({"loadguard_fingerprint": 1, "tensors": old["tensors"], "ties": old["ties"]}))
    edit_json(bert / "config.json", hidden_act="relu")
    outcome = cli("verify", bert, "--against", "f.json", "--json")
    assert (outcome.status, outcome.json["runs"]) == (0, [])
    assert cli("verify", bert, "--against", "f.json", "--save", "f.json", "--allow", QUERY).status == 0
    assert json.loads(Path("f.json").read_text())["runs"].keys() == {"forward"}


def test_a_pipelines_scheduler_is_part_of_its_behaviour(cli, pipeline):
    ran = cli("verify", pipeline, "--save", "f.json", "--json").json["runs"]
    assert {"pipeline", "unet/forward", "vae/forward", "text_encoder/forward"} <= set(ran)
    edit_json(pipeline / "scheduler/scheduler_config.json", prediction_type="v_prediction")
    found = cli("verify", pipeline, "--against", "f.json", "--json").json["findings"]
    assert [finding["name"] for finding in found] == ["pipeline", "scheduler.prediction_type"]


def test_a_pipeline_that_takes_an_image_is_given_one(cli, pipeline):
    assert "pipeline" in cli("verify", pipeline, "--class", "StableDiffusionImg2ImgPipeline", "--json").json["runs"]
