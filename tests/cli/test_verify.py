import json
import shutil
from pathlib import Path

import pytest

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")
safetensors = pytest.importorskip("safetensors.torch")

QUERY, KEY = (f"bert.encoder.layer.0.attention.self.{name}.weight" for name in ("query", "key"))


@pytest.fixture
def bert(cli):
    sizes = {"hidden_size": 8, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 16}
    transformers.BertForMaskedLM(transformers.BertConfig(vocab_size=20, **sizes)).save_pretrained("bert")
    return Path("bert")


def edit_weights(path, change):
    weights = {name: tensor.clone() for name, tensor in safetensors.load_file(path).items()}
    change(weights)
    safetensors.save_file(weights, path, metadata={"format": "pt"})


def edit_json(path, **fields):
    path.write_text(json.dumps(json.loads(path.read_text()) | fields))


def findings(outcome):
    return {finding["name"]: finding["kind"] for finding in outcome.json["findings"]}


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
        (("bert/model.safetensors",), "this is a file"),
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
