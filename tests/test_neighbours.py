"""Loads beside torchmetrics, torchao, quanto and DeepSpeed. `tox run -e neighbours` has them all."""

import subprocess
import sys
from importlib.util import find_spec

import pytest

torch = pytest.importorskip("torch")
nn = torch.nn

from loadguard.reproductions.tiny import trained, write  # noqa: E402

pytestmark = pytest.mark.usefixtures("guarded")


def test_a_metric_keeps_its_sums_in_float32():
    torchmetrics = pytest.importorskip("torchmetrics")
    model = nn.ModuleDict({"net": nn.Linear(2, 2), "mean": torchmetrics.MeanMetric()}).bfloat16()
    for step in range(1000):
        model["mean"].update(float(step >= 500))
    assert model["mean"].compute() == 0.5


def test_a_torchao_model_on_meta_takes_a_copying_load():
    quantization = pytest.importorskip("torchao.quantization")
    eager = trained(nn.Sequential(nn.Linear(32, 32)))
    with torch.device("meta"):
        model = nn.Sequential(nn.Linear(32, 32))
    for each in (eager, model):
        quantization.quantize_(each, quantization.Int8WeightOnlyConfig())
    model.load_state_dict(eager.state_dict())
    assert torch.equal(model(torch.ones(1, 32)), eager(torch.ones(1, 32)))


def test_diffusers_reloads_what_it_quantized_with_quanto(tmp_path):
    pytest.importorskip("optimum.quanto", minversion="0.2.6")
    diffusers = pytest.importorskip("diffusers", minversion="0.33")
    sizes = {"in_channels": 16, "attention_head_dim": 16, "joint_attention_dim": 16, "pooled_projection_dim": 16}
    flux = diffusers.FluxTransformer2DModel
    trained(
        flux(num_layers=1, num_single_layers=1, num_attention_heads=2, axes_dims_rope=[4, 4, 8], **sizes)
    ).save_pretrained(tmp_path / "float")
    config = diffusers.QuantoConfig(weights_dtype="int8")
    eager = flux.from_pretrained(tmp_path / "float", quantization_config=config, torch_dtype=torch.float32)
    eager.save_pretrained(tmp_path / "int8")
    model = flux.from_pretrained(tmp_path / "int8", torch_dtype=torch.float32)
    inputs = [torch.ones(shape) for shape in ((1, 4, 16), (1, 3, 16), (1, 16), (1,), (4, 3), (3, 3))]
    with torch.no_grad():
        torch.testing.assert_close(model(*inputs).sample, eager(*inputs).sample)


def quantization_config(method):
    transformers = pytest.importorskip("transformers")
    if method == "torchao":
        weights_only = pytest.importorskip("torchao.quantization").Int8WeightOnlyConfig(version=2)
        return transformers.TorchAoConfig(weights_only)
    pytest.importorskip("bitsandbytes")
    nested = {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True}
    return transformers.BitsAndBytesConfig(**{"4bit": nested, "8bit": {"load_in_8bit": True}}[method])


def small_llama():
    transformers = pytest.importorskip("transformers", minversion="5")
    sizes = {"hidden_size": 128, "intermediate_size": 128, "num_hidden_layers": 1, "num_attention_heads": 2}
    return trained(transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=32, **sizes)))


def require_as_stock(cls, folder, stock):
    with stock():
        expected = cls.from_pretrained(folder)
    model, ids = cls.from_pretrained(folder), torch.tensor([[3, 9, 4]])
    assert model.state_dict().keys() == expected.state_dict().keys()
    assert torch.equal(model(ids).logits, expected(ids).logits)
    return model


@pytest.mark.parametrize("method", ["4bit", "8bit", "torchao"])
def test_a_quantized_checkpoint_loads_as_it_does_without_us(method, stock, tmp_path):
    config = quantization_config(method)
    (eager := small_llama()).save_pretrained(tmp_path / "float")
    type(eager).from_pretrained(tmp_path / "float", quantization_config=config).save_pretrained(tmp_path / "codes")
    require_as_stock(type(eager), tmp_path / "codes", stock)


def test_so_does_one_that_transformers_decodes_itself(stock, tmp_path):
    state, key = (eager := small_llama()).state_dict(), "model.layers.0.mlp.up_proj.weight"
    eager.config.quantization_config = {"quant_method": "fp8", "weight_block_size": [128, 128], "dequantize": True}
    eager.config.save_pretrained(tmp_path)
    codes = state[key].to(torch.float8_e4m3fn)
    write(state | {key: codes, f"{key}_scale_inv": torch.full((1, 1), 0.5)}, tmp_path / "model.safetensors")
    assert torch.equal(require_as_stock(type(eager), tmp_path, stock).get_parameter(key), codes.float() / 2)


# DeepSpeed patches torch for good, so this has a process of its own.
UNDER_ZERO_3 = """
import os, sys
from pathlib import Path
import loadguard
loadguard.install(strict=True)
os.environ.update(DS_ACCELERATOR="cpu", RANK="0", LOCAL_RANK="0", WORLD_SIZE="1", LOCAL_SIZE="1", HF_HUB_OFFLINE="1")
os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
import deepspeed, torch, transformers
from torch import nn
from transformers.integrations import HfDeepSpeedConfig
from loadguard.reproductions import tiny

class Model(tiny.custom_base()):
    def __init__(self, config):
        super().__init__(config)
        self.proj, self.out = nn.Linear(64, 64), nn.Linear(64, 4)
        self.pooler = nn.ParameterDict({"query": nn.init.uniform_(nn.Parameter(torch.zeros(16)), 1, 2)})
        self.register_buffer("steps", torch.arange(4.0) / 3, persistent=False)
        self.post_init()

folder = Path(sys.argv[1])
eager = tiny.saved(Model, folder)
tiny.write({k: v for k, v in eager.state_dict().items() if "query" not in k}, folder / "model.safetensors")
torch.use_deterministic_algorithms(True)
torch.distributed.init_process_group("gloo", init_method=f"file://{folder}/store", rank=0, world_size=1)
deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # it would compile an extension
config = HfDeepSpeedConfig({"zero_optimization": {"stage": 3}, "train_batch_size": 1})
quantized = transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
for options in ({}, {"quantization_config": quantized}):
    model = Model.from_pretrained(folder, **options)
    with deepspeed.zero.GatheredParameters(list(model.parameters())):
        assert 1 <= model.pooler.query.min() < model.pooler.query.max() <= 2, model.pooler.query
        assert torch.equal(model.out.bias, eager.out.bias.to(model.out.bias))
    assert torch.equal(model.steps, eager.steps)
"""


@pytest.mark.skipif(not (find_spec("deepspeed") and find_spec("bitsandbytes")), reason="needs deepspeed, bitsandbytes")
def test_new_weights_and_buffers_are_the_constructors_under_zero_3(tmp_path):
    done = subprocess.run([sys.executable, "-c", UNDER_ZERO_3, tmp_path], capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr[-4000:]
