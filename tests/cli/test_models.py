"""Each form in which users have a model."""

import json
import shutil
import sys
import textwrap
from pathlib import Path

import pytest

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

from loadguard.reproductions import tiny  # noqa: E402
from tests.cli.checkpoints import by_name, edit_json, edit_weights, saved  # noqa: E402

SAVE, AGAINST = ("--save", "f.json", "--json"), ("--against", "f.json", "--json")


def test_an_adapter_is_loaded_onto_its_base(cli):
    peft = pytest.importorskip("peft")
    base = transformers.AutoModelForCausalLM.from_pretrained(saved("Llama"))
    config = peft.LoraConfig(task_type="CAUSAL_LM", r=2, target_modules=["q_proj"], init_lora_weights=False)
    peft.get_peft_model(base, config).save_pretrained("adapter")
    assert cli("verify", "adapter", *SAVE).json["runs"] == ["forward", "generate"]
    Path("llama").rename("moved")
    assert "Name another with --base" in cli("verify", "adapter", "--base", "./gone/now").err
    assert cli("verify", "adapter", "--base", "moved", *AGAINST).status == 0
    edit_json(Path("adapter/adapter_config.json"), lora_alpha=64)
    assert {"forward", "adapter default.lora_alpha"} <= by_name(
        cli("verify", "adapter", "--base", "moved", *AGAINST)
    ).keys()


def test_an_adapter_may_bring_the_head_that_its_base_lacks(cli):
    peft = pytest.importorskip("peft")
    base = transformers.AutoModelForSequenceClassification.from_pretrained(saved("Bert", "Model"), num_labels=3)
    peft.get_peft_model(base, peft.LoraConfig(task_type="SEQ_CLS", r=2)).save_pretrained("adapter")
    outcome = cli("verify", "adapter", *SAVE)
    assert outcome.status == 0, outcome
    assert cli("verify", "adapter", *AGAINST).status == 0
    edit_weights(
        Path("adapter/adapter_model.safetensors"), lambda all: [w.add_(1) for k, w in all.items() if "classifier" in k]
    )
    assert "forward" in by_name(cli("verify", "adapter", *AGAINST))


def test_every_module_of_a_sentence_transformer_counts(cli):
    package = pytest.importorskip("sentence_transformers")
    models = pytest.importorskip("sentence_transformers.models")
    tiny.tokenizer().save_pretrained(base := saved("Bert", "Model"))
    modules = [models.Transformer(str(base)), models.Pooling(16), models.Dense(16, 4), models.Normalize()]
    package.SentenceTransformer(modules=modules).save("st", create_model_card=False)
    assert cli("verify", "st", *SAVE).json["runs"] == ["encode"]
    assert cli("verify", "st", *AGAINST).status == 0
    listed = json.loads(Path("st/modules.json").read_text())
    Path("st/modules.json").write_text(json.dumps(listed[:-1]))
    assert by_name(cli("verify", "st", *AGAINST)).keys() == {"encode", "encoder.modules"}
    shutil.rmtree("st/2_Dense")
    assert cli("verify", "st", *AGAINST).status == 1
    Path("st/modules.json").write_text(json.dumps([listed[0] | {"type": "brought.Module"}]))
    assert "--trust-remote-code" in cli("verify", "st").err


def test_a_single_file_of_transformers_is_the_same_as_its_folder(cli):
    cli("verify", model := saved("Llama"), *SAVE)
    (model / "model.safetensors").rename("Step 10.SafeTensors")
    assert "--config" in cli("verify", "Step 10.SafeTensors").err
    assert cli("verify", "Step 10.SafeTensors", "--config", model, *AGAINST).status == 0
    shutil.copy("Step 10.SafeTensors", model / "last.safetensors")
    assert cli("verify", model, "--file", "last.safetensors", *AGAINST).status == 0
    Path("last.ckpt").touch()
    assert "--allow-pickle" in cli("verify", "last.ckpt", "--config", model).err


def test_a_single_file_of_diffusers(cli):
    diffusers = pytest.importorskip("diffusers", minversion="0.35")
    sizes = {"num_layers": 1, "num_single_layers": 1, "attention_head_dim": 8, "num_attention_heads": 2}
    widths = {"in_channels": 4, "joint_attention_dim": 8, "pooled_projection_dim": 8, "axes_dims_rope": (2, 2, 4)}
    diffusers.FluxTransformer2DModel(**sizes, **widths).save_pretrained("flux")
    assert cli("verify", "flux", *SAVE).json["runs"] == ["forward"]
    Path("flux/diffusion_pytorch_model.safetensors").rename("one.safetensors")
    assert cli("verify", "one.safetensors", "--config", "flux", *AGAINST).status == 0


def write_gguf(gguf, epsilon):
    writer = gguf.GGUFWriter("tiny.gguf", "llama")
    writer.add_name("tiny")
    numbers = {"context_length": 64, "embedding_length": 32, "block_count": 1, "feed_forward_length": 32}
    numbers |= {"head_count": 2, "head_count_kv": 2, "vocab_size": 32, "layer_norm_rms_eps": epsilon, "file_type": 0}
    for key, number in numbers.items():
        getattr(writer, f"add_{key}")(number)
    torch.manual_seed(0)
    for name in ("attn_q", "attn_k", "attn_v", "attn_output", "ffn_gate", "ffn_up", "ffn_down"):
        kind = gguf.GGMLQuantizationType.Q8_0
        writer.add_tensor(f"blk.0.{name}.weight", gguf.quantize(torch.randn(32, 32).numpy(), kind), raw_dtype=kind)
    for name in ("token_embd", "output", "output_norm", "blk.0.attn_norm", "blk.0.ffn_norm"):
        writer.add_tensor(f"{name}.weight", torch.randn([32] if "norm" in name else [32, 32]).numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def test_gguf(cli):
    gguf = pytest.importorskip("gguf")
    write_gguf(gguf, 1e-5)
    outcome = cli("verify", "tiny.gguf", *SAVE)
    assert outcome.status == 0 and outcome.json["runs"] == ["forward", "generate"]
    assert cli("verify", "tiny.gguf", *AGAINST).status == 0
    write_gguf(gguf, 0.5)
    assert {"forward", "config.rms_norm_eps"} <= by_name(cli("verify", "tiny.gguf", *AGAINST)).keys()


def test_the_scales_of_a_4_bit_model_count(cli):
    pytest.importorskip("bitsandbytes")
    options = {"quantization_config": transformers.BitsAndBytesConfig(load_in_4bit=True), "device_map": "cpu"}
    source = saved("Llama", hidden_size=64, intermediate_size=64)
    transformers.LlamaForCausalLM.from_pretrained(source, **options).save_pretrained("four")
    assert cli("verify", "four", *SAVE).status == cli("verify", "four", *AGAINST).status == 0
    name = "model.layers.1.mlp.up_proj.weight"
    edit_weights(Path("four/model.safetensors"), lambda weights: weights[f"{name}.absmax"][0].mul_(1.001))
    assert "scales differ" in by_name(cli("verify", "four", *AGAINST))[name]["cause"]


OWN = """
import torch

class Pair(torch.nn.Module):
    power = 1
    def __init__(self):
        super().__init__()
        self.left, self.right = torch.nn.Linear(2, 2), torch.nn.Linear(2, 2)
    def forward(self, x, y):
        return {"sum": self.left(x) + self.right(y) ** self.power}

def load(dropped=None):
    model = Pair()
    model.load_state_dict({k: v for k, v in torch.load("own.pt").items() if k != dropped}, strict=False)
    return model

def load_in_part():
    return load("right.bias")

def load_left():
    return load().left

def example():
    return torch.randn(3, 2), torch.ones(3, 2)

torch.save({name: torch.full_like(value, 0.3) for name, value in Pair().state_dict().items()}, "own.pt")
"""


@pytest.fixture
def own(cli, monkeypatch):
    Path("own.py").write_text(textwrap.dedent(OWN))
    monkeypatch.setattr(sys, "path", list(sys.path))
    yield
    sys.modules.pop("own", None)


def test_a_function_of_the_users_loads_the_model(cli, own):
    assert cli("verify", "own.py:load_left", "--json").json["runs"] == ["forward"]
    assert by_name(cli("verify", "own:load_in_part", "--json")).keys() == {"right.bias"}


@pytest.mark.parametrize("inputs", ["own:example", "inputs.json", "inputs.safetensors"])
def test_where_no_inputs_can_be_made_the_user_gives_them(cli, own, inputs):
    outcome = cli("verify", "own:load")
    assert outcome.status == 0 and "no inputs can be made" in outcome.out and "not checked" in outcome.out
    Path("inputs.json").write_text(json.dumps({"x": [[1.0, 2]], "y": [[3.0, 4]]}), encoding="utf-8-sig")
    tiny.write({"x": torch.ones(2), "y": torch.ones(2)}, Path("inputs.safetensors"))
    outcome = cli("verify", "own:load", "--inputs", inputs, *SAVE)
    assert (outcome.json["runs"], outcome.json["notes"]) == (["given inputs"], [])
    assert cli("verify", "own:load", "--inputs", inputs, *AGAINST).status == 0
    assert "was saved with --inputs" in cli("verify", "own:load", *AGAINST).err
    sys.modules["own"].Pair.power = 2
    assert by_name(cli("verify", "own:load", "--inputs", inputs, *AGAINST)).keys() == {"given inputs"}
