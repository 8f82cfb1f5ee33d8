"""Outputs and settings. A replaced method stands in for a release that computes something else."""

import json
import time
from pathlib import Path

import pytest

from loadguard.cli import output

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

from transformers.models.llama import modeling_llama  # noqa: E402

from loadguard.cli.behaviour.arithmetic import Repeatable  # noqa: E402
from loadguard.cli.fingerprint.sketch import distance, output_sketch  # noqa: E402
from loadguard.reproductions import tiny  # noqa: E402
from tests.cli.checkpoints import by_name, edit_json, edit_weights, saved  # noqa: E402

T5 = {"d_ff": 8, "d_kv": 4, "num_layers": 2, "decoder_start_token_id": 0}


@pytest.fixture
def again(cli):
    def save(model, *options):
        outcome = cli("verify", model, "--save", "f.json", *options)
        assert outcome.status == 0, outcome
        return lambda *more: cli("verify", model, "--against", "f.json", "--json", *options, *more)

    return save


@pytest.fixture
def change(monkeypatch):
    def after(owner, edit):
        forward = owner.forward
        monkeypatch.setattr(owner, "forward", lambda self, x: edit(forward(self, x)))

    return after


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
def test_a_small_change_in_the_code_is_traced_to_its_module(again, change, dtype):
    verify = again(saved("Llama"), "--dtype", dtype)
    assert verify().status == 0 and verify().json["runs"] == ["forward", "generate"]
    change(modeling_llama.LlamaMLP, lambda result: result + 0.002 * result.flip(-1))
    assert by_name(verify())["forward"]["remedy"] == "They first part at model.layers.0.mlp."


def test_another_rounding_is_no_change(again, change):
    verify = again(saved("Llama"))
    change(torch.nn.Linear, lambda result: result.nextafter(result * 2))
    assert verify().status == 0


def test_a_change_in_the_cached_steps_alone_is_found(again, change):
    verify = again(saved("Llama"))
    change(modeling_llama.LlamaMLP, lambda result: result.flip(-1) if result.shape[1] == 1 else result)
    found = by_name(verify())
    assert found.keys() == {"generate"} and "model.layers.0.mlp" in found["generate"]["remedy"]


def test_padding_counts_only_where_it_reaches_other_places(again, monkeypatch):
    verify, forward = again(saved("Llama", "Model")), transformers.LlamaModel.forward

    def with_other_padding(self, input_ids, attention_mask):
        return forward(self, input_ids + (1 - attention_mask), attention_mask)

    monkeypatch.setattr(transformers.LlamaModel, "forward", with_other_padding)
    assert verify().status == 0
    monkeypatch.setattr(transformers.LlamaModel, "forward", lambda self, input_ids, **_: forward(self, input_ids))
    cause = by_name(verify())["forward"]["cause"]
    assert cause.count(" by ") == 1 and "last_hidden_state with padding" in cause


@pytest.mark.parametrize(("fault", "message"), [(lambda x: 1 / 0, "ZeroDivision"), (lambda x: x * torch.nan, "NaN")])
def test_a_crash_is_a_finding(cli, again, change, fault, message):
    verify = again(model := saved("Llama"))
    change(modeling_llama.LlamaMLP, fault)
    for outcome in (verify(), cli("verify", model, "--json")):
        assert by_name(outcome).keys() == {"forward"} and message in by_name(outcome)["forward"]["cause"]
    outcome = cli("verify", model, "--no-run")
    assert outcome.status == 0 and "its outputs are not checked" in outcome.out


def test_nan_from_a_diffusers_model_is_a_finding(cli):
    pytest.importorskip("diffusers")
    (unet := tiny.unet()).register_to_config(norm_eps=-1e9)
    unet.save_pretrained("unet")
    assert "NaN" in by_name(cli("verify", "unet", "--json"))["forward"]["cause"]


def test_a_crash_in_16_bits_alone_is_a_finding(again, change):
    verify = again(saved("Llama"), "--dtype", "bfloat16")
    change(modeling_llama.LlamaRMSNorm, lambda result: result.float())
    assert by_name(verify()).keys() == {"forward in 16 bits"}


def test_widened_16_bit_weights_give_what_float32_gives():
    model = tiny.trained(torch.nn.Sequential(torch.nn.Embedding(4, 600), torch.nn.Linear(600, 2000))).bfloat16()
    with Repeatable(widens=True):
        result = model(torch.arange(4))
    assert model[1].weight.dtype == torch.bfloat16
    torch.testing.assert_close(result, model.float()(torch.arange(4)))


def test_sketches_are_about_as_far_apart_as_their_outputs():
    torch.manual_seed(0)
    values = torch.randn(5, 1000)
    for moved in (values + 0.01, values + 0.01 * torch.randn_like(values), values * 1.01):
        assert 0.003 < distance(output_sketch(values, 12), output_sketch(moved, 12)) < 0.03
    assert distance(output_sketch(values, 12), output_sketch(values.flip(0), 12)) > 0.5


def test_a_changed_setting_is_named_whether_or_not_the_inputs_reach_it(again):
    verify = again(model := saved("Mistral", num_key_value_heads=2))
    edit_json(model / "config.json", attention_dropout=0.1)
    assert verify().status == 0
    edit_json(model / "config.json", sliding_window=2048)
    assert {name: each["cause"] for name, each in by_name(verify()).items()} == {
        "config.sliding_window": "was 4096 and is 2048"
    }
    edit_json(model / "config.json", hidden_act="relu")
    assert by_name(verify()).keys() == {"forward", "generate", "config.hidden_act", "config.sliding_window"}


def test_another_release_may_spell_the_same_config_file_its_own_way(again):
    verify = again(model := saved("Llama"))
    old = json.loads(Path("f.json").read_text())
    old["versions"]["transformers"], old["settings"]["config"]["max_position_embeddings"] = "4.0.0", 7
    Path("f.json").write_text(json.dumps(old))
    assert verify().status == 0
    edit_json(model / "config.json", max_position_embeddings=99)
    assert "config.max_position_embeddings" in by_name(verify())


def test_the_tokenizer_and_generation_settings_are_compared(again):
    model = saved("Llama")
    tiny.tokenizer().save_pretrained(model)
    verify = again(model)
    edit_json(model / "generation_config.json", do_sample=True, temperature=0.5)
    other = tiny.tokenizer()
    other.add_tokens(["fox"])
    other.save_pretrained(model)
    assert {"generation.temperature", "tokenizer.ids of text 1"} <= by_name(verify()).keys()
    for file in (*model.glob("*token*"), *model.glob("vocab.json")):
        file.unlink()
    assert "tokenizer" in by_name(verify())


def test_an_expert_that_no_input_reaches_is_compared(again):
    model = saved("Mixtral", num_key_value_heads=2, num_local_experts=4, num_experts_per_tok=1)
    edit_weights(model / "model.safetensors", lambda all: [w.zero_() for k, w in all.items() if "gate.weight" in k])
    verify = again(model)
    edit_weights(model / "model.safetensors", lambda all: [w.add_(1) for k, w in all.items() if ".1.w2" in k])
    assert {finding["kind"] for finding in verify().json["findings"]} == {"changed"}


@pytest.mark.parametrize(
    ("family", "head", "settings", "runs"),
    [
        ("ViT", "ForImageClassification", {"image_size": 8, "patch_size": 4}, ["forward"]),
        ("ViTMAE", "Model", {"image_size": 8, "patch_size": 2}, ["forward"]),  # it draws a mask
        ("Wav2Vec2", "ForCTC", {"conv_dim": [4] * 7}, ["forward"]),
        ("GPT2", "ForSequenceClassification", {}, ["forward"]),  # it has no padding token
        (
            "T5",
            "ForConditionalGeneration",
            T5,
            ["forward", "generate"],
        ),
        ("CLIP", "Model", {"text_config": tiny.TEXT, "vision_config": tiny.VISION}, ["forward"]),
    ],
)
def test_inputs_are_made_for_each_kind_of_model(again, family, head, settings, runs):
    outcome = again(saved(family, head, **settings))()
    assert (outcome.status, outcome.json["runs"]) == (0, runs)


def test_a_long_job_shows_that_it_is_alive(monkeypatch, capsys):
    monkeypatch.setattr(output, "WAITING_INTERVAL_SECONDS", 0.001)
    shown = ""
    with output.working("running"):
        for _ in range(5000):
            time.sleep(0.001)
            if shown := capsys.readouterr().err:
                break
    assert shown.startswith("running: ")
