"""transformers' own paths across ranks: only rank 0 reads the weights, tensor parallelism, and its own sharding."""

import copy

import pytest

pytest.importorskip("torch", minversion="2.7")
pytest.importorskip("transformers")
pytest.importorskip("accelerate")

import torch
import torch.distributed as dist
import transformers
from packaging.version import Version
from torch.distributed.tensor import DTensor, distribute_tensor

import loadguard
from loadguard.reproductions import Wrong, tiny
from tests.fsdp import models
from tests.fsdp.sharding import Collectives, gathered, load_broadcast, require_same, require_same_step, shard, step

each_model = pytest.mark.parametrize("kind", ["llama", "clip", "custom"])
VERSION = Version(transformers.__version__)


@pytest.fixture
def only_rank_0_reads(monkeypatch):
    monkeypatch.setenv("ACCELERATE_USE_FSDP", "true")
    monkeypatch.setenv("FSDP_CPU_RAM_EFFICIENT_LOADING", "true")


def saved(model, folder):
    # Every rank calls it, since recent versions wait for the others, and only rank 0's copy is read.
    model.save_pretrained(folder if dist.get_rank() == 0 else folder / "unused")
    dist.barrier()
    return model


def broadcast_as_accelerate_does(model):
    """The steps of its FSDP2 preparation, which an `Accelerator` only takes on a GPU."""
    state = model.state_dict()
    unsaved = copy.deepcopy({name: buffer for name, buffer in model.named_buffers() if name not in state})
    model.to("meta").tie_weights()
    shards = {}
    for name, target in shard(model).state_dict().items():
        whole = state[name] if dist.get_rank() == 0 else torch.empty(target.shape, dtype=target.dtype)
        dist.broadcast(whole, src=0)
        is_sharded = isinstance(target, DTensor)
        shards[name] = distribute_tensor(whole, target.device_mesh, target.placements) if is_sharded else whole
    model.load_state_dict(shards, assign=True)
    for name, buffer in unsaved.items():
        owner, _, key = name.rpartition(".")
        model.get_submodule(owner).register_buffer(key, buffer, persistent=False)
    model.tie_weights()


def broadcast_with_torch(model):
    source = copy.deepcopy(model)
    load_broadcast(shard(model.to("meta")).to_empty(device="cpu"), source)


@each_model
@pytest.mark.parametrize("broadcast", [broadcast_as_accelerate_does, broadcast_with_torch])
def test_only_rank_0_reads_the_weights(kind, broadcast, folder, only_rank_0_reads):
    eager = saved(models.eager(kind), folder)
    model = type(eager).from_pretrained(folder).train()
    broadcast(model)
    for module in eager.modules():  # any move parts a buffer from an attribute that was the same tensor
        module._buffers.update(copy.deepcopy(module._buffers))
    require_same_step(model, eager)


@pytest.mark.parametrize("kind", ["llama", "custom"])
def test_no_rank_reads_or_sends_more_than_with_transformers_alone(kind, folder, only_rank_0_reads, stock):
    eager = saved(models.eager(kind), folder)
    with Collectives() as collectives:
        model = type(eager).from_pretrained(folder)
    with stock():
        alone = type(eager).from_pretrained(folder)
    assert collectives.count == 0
    assert weights_read(model, eager) == weights_read(alone, eager)


def weights_read(model, eager):
    pairs = zip(model.parameters(), eager.parameters(), strict=True)
    return ["meta" if have.is_meta else torch.equal(have, want) for have, want in pairs]


@pytest.mark.skipif(VERSION.major < 5, reason="transformers 4 builds buffers for real")
def test_transformers_alone_loses_the_buffer_of_a_custom_class(folder, only_rank_0_reads, stock):
    eager = saved(models.eager("custom"), folder)
    with stock():
        model = models.Custom.from_pretrained(folder)
        broadcast_as_accelerate_does(model)
    with pytest.raises(Wrong, match="steps differs"):
        require_same(model, eager)


class WithTemperature(transformers.LlamaForCausalLM):
    def __init__(self, config):
        super().__init__(config)
        self.temperature = torch.nn.Parameter(torch.ones(1))  # a name with no dot
        self.register_buffer("steps", torch.arange(4.0) / 3, persistent=False)


@pytest.mark.skipif(Version("4.52") > VERSION, reason="older versions are not known to shard on the CPU")
def test_tensor_parallel_load_of_a_dotless_parameter(folder):
    config = transformers.LlamaConfig(**{**models.LLAMA, "vocab_size": 64, "intermediate_size": 16})
    config.tie_word_embeddings = False
    eager = saved(tiny.trained(WithTemperature(config)), folder)
    config_class = getattr(getattr(transformers, "distributed", None), "DistributedConfig", None)
    options = (
        {"distributed_config": config_class(tp_size=2)} if hasattr(config_class, "tp_size") else {"tp_plan": "auto"}
    )
    model = WithTemperature.from_pretrained(folder, **options)
    ids = torch.arange(12).view(2, 6)
    logits = model(ids).logits
    weight = model.model.layers[0].mlp.up_proj.weight
    assert (weight.to_local() if isinstance(weight, DTensor) else weight).shape == (8, 16)
    assert torch.equal(model.temperature, eager.temperature)
    assert torch.equal(model.steps, eager.steps)
    assert loadguard.audit(model, deep=True).ok
    torch.testing.assert_close(logits, eager(ids).logits)  # each rank sums its own part first


def test_transformers_own_sharding_trains_as_it_does_alone(folder, stock):
    config_class = getattr(getattr(transformers, "distributed", None), "DistributedConfig", None)
    if not hasattr(config_class, "fsdp_size"):
        pytest.skip("this from_pretrained does not shard")
    eager = saved(models.eager("llama"), folder)
    model = type(eager).from_pretrained(folder, distributed_config=config_class(fsdp_size=2)).train()
    require_same(model, eager)
    step(model)
    with stock():
        alone = type(eager).from_pretrained(folder, distributed_config=config_class(fsdp_size=2)).train()
        step(alone)
    assert isinstance(model.lm_head.weight, DTensor)
    require_same(model, gathered(alone))
