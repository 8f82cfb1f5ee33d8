"""Trained from scratch: built on meta, sharded, and given its constructor's initialisation."""

import contextlib
import copy
import itertools

import pytest

pytest.importorskip("torch", minversion="2.7")
pytest.importorskip("transformers")

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel, MixedPrecision
from torch.distributed.fsdp.wrap import ModuleWrapPolicy
from torch.distributed.tensor import init_device_mesh
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import loadguard
from loadguard.reproductions.tiny import on_meta
from tests.fsdp import models
from tests.fsdp.sharding import Collectives, require_same, require_same_step, shard

CPU = torch.device("cpu")


@pytest.mark.parametrize("kind", ["llama", "clip", "custom"])
def test_two_ranks_match_one_process_step_for_step(kind):
    torch.manual_seed(dist.get_rank())
    model = shard(models.on_meta(kind))
    with Collectives() as collectives:
        loadguard.materialize(model, "cpu", seed=7)
    assert collectives.count == 0
    alone = loadguard.materialize(models.on_meta(kind), "cpu", seed=7)
    for _ in range(3):
        require_same_step(model, alone)
        model.zero_grad()
        alone.zero_grad()


def test_a_rank_holds_its_shards_and_one_whole_tensor():
    model = shard(on_meta(lambda: nn.Sequential(*(nn.Linear(256, 256, bias=False) for _ in range(10)))))
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        loadguard.materialize(model, "cpu", seed=0)
    events = sorted(profile.kineto_results.events(), key=lambda event: event.start_ns())
    peak = max(itertools.accumulate(event.nbytes() for event in events if event.name() == "[memory]"))
    assert 5 < peak / (256 * 256 * 4) < 6.1


def test_with_no_seed_ranks_that_are_seeded_alike_have_the_model_of_one_process():
    model = loadguard.materialize(shard(models.on_meta("llama")), "cpu")
    torch.manual_seed(0)
    require_same(model, loadguard.materialize(models.on_meta("llama"), "cpu"))


@pytest.mark.filterwarnings("ignore:The ranks are not seeded alike")
def test_with_no_seed_other_ranks_agree_too_and_tensor_parallel_computes_the_same():
    torch.manual_seed(dist.get_rank())
    model = on_meta(lambda: nn.Sequential(nn.Linear(4, 6), nn.Linear(6, 4), nn.Linear(4, 4)))
    whole = copy.deepcopy(model)
    parallelize_module(model, init_device_mesh("cpu", (2,)), {"0": ColwiseParallel(), "1": RowwiseParallel()})
    result = loadguard.materialize(model, "cpu")(torch.ones(4)).detach()
    torch.testing.assert_close(result, loadguard.materialize(whole, "cpu")(torch.ones(4)))
    dist.broadcast(first := result.clone(), 0)
    assert torch.equal(result, first)


@pytest.mark.parametrize("is_before_sharding", [False, True])
def test_an_optimizer_may_be_made_first(is_before_sharding):
    model = models.on_meta("custom") if is_before_sharding else shard(models.on_meta("custom"))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.5, foreach=False)
    loadguard.materialize(shard(model) if is_before_sharding else model, "cpu", seed=7)
    models.loss_of(model, dist.get_rank()).backward()
    optimizer.step()
    models.step_in_one_process(alone := loadguard.materialize(models.on_meta("custom"), "cpu", seed=7), 2)
    require_same(model, alone)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Sequential(nn.Linear(8, 8)), nn.Sequential(nn.Linear(8, 8)))
        self.head, self.spare = nn.Linear(8, 3), nn.Linear(8, 8)

    def forward(self, inputs, uses_spare=False):
        return self.head(self.layers(self.spare(inputs) if uses_spare else inputs)).sum()


def flattened(fill, **options):
    def give_memory(module):
        module.to_empty(device=CPU, recurse=False)
        if isinstance(module, nn.Linear) and fill(module):
            module.reset_parameters()

    model = on_meta(Net)
    model.spare.is_spare = True
    policy = ModuleWrapPolicy({nn.Sequential})
    return FullyShardedDataParallel(model, device_id=CPU, param_init_fn=give_memory, auto_wrap_policy=policy, **options)


flat_options = pytest.mark.parametrize(
    "options", [{}, {"use_orig_params": True, "mixed_precision": MixedPrecision(torch.bfloat16)}], ids=["plain", "bf16"]
)


@flat_options
def test_fsdp1_refuses_a_layer_that_nothing_filled_when_it_is_read(options):
    model = flattened(lambda module: not hasattr(module, "is_spare"), **options)
    for _ in range(2):
        model(torch.ones(8)).backward()
    with pytest.raises(loadguard.LoadError, match=r"spare\.weight, spare\.bias: uninitialised"):
        model(torch.ones(8), uses_spare=True)


@flat_options
@pytest.mark.parametrize("loads", [True, False])
def test_fsdp1_with_a_load_after_wrapping(options, loads):
    model, eager = flattened(lambda module: False, **options), Net()
    if loads:
        model.load_state_dict(eager.state_dict())
    with contextlib.nullcontext() if loads else pytest.raises(loadguard.LoadError, match="never loaded"):
        torch.testing.assert_close(model(torch.ones(8), True).float(), eager(torch.ones(8), True), atol=0.05, rtol=0)
        assert not any(module._forward_pre_hooks or module._forward_hooks for module in model.modules())
