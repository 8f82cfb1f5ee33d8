"""Built on meta, sharded with fully_shard, and loaded by torch.distributed.checkpoint."""

import itertools
import runpy
from pathlib import Path

import pytest

pytest.importorskip("torch", minversion="2.7")
pytest.importorskip("transformers")

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import transformers
from torch.distributed.checkpoint.state_dict import get_model_state_dict, set_model_state_dict
from torch.distributed.fsdp import MixedPrecisionPolicy

import loadguard
from loadguard.reproductions import Wrong
from tests.fsdp import models
from tests.fsdp.sharding import (
    Collectives,
    load_broadcast,
    load_full,
    load_sharded,
    require_same,
    require_same_step,
    shard,
    step,
)

each_model = pytest.mark.parametrize("kind", ["llama", "clip", "custom"])
each_load = pytest.mark.parametrize("load", [load_sharded, load_full, load_broadcast])
each_start = pytest.mark.parametrize("start", ["to_empty", "meta"])


def sharded(kind, start="to_empty", **options):
    model = shard(models.on_meta(kind), **options)
    return model.to_empty(device="cpu") if start == "to_empty" else model


def names_in(findings):
    return {finding.name for finding in findings}


@each_model
@each_load
@each_start
def test_a_load_and_a_step_equal_a_single_process(kind, load, start, folder):
    model, eager = sharded(kind, start), models.eager(kind)
    load(model, eager, folder)
    require_same_step(model, eager)


@each_load
@each_start
def test_torch_alone_loses_tensors_with_as_many_collectives(load, start, folder, stock):
    eager = models.eager("llama")
    with Collectives() as guarded:
        load(sharded("llama", start), eager, folder / "guarded")
    with stock(), Collectives() as alone:
        model = sharded("llama", start)
        load(model, eager, folder / "alone")
    assert guarded.count == alone.count > 0
    with pytest.raises(Wrong):
        require_same(model, eager)


def test_the_first_step_and_audit_add_no_collective(stock):
    with stock():
        plain = shard(models.eager("llama"))
        with Collectives() as alone:
            step(plain)
    model = sharded("llama")
    load_full(model, models.eager("llama"))
    with Collectives() as guarded:
        step(model)
        assert loadguard.audit(model, deep=True).ok
        loadguard.restore(model, lambda: models.build("llama"))
    assert guarded.count == alone.count > 0


def test_no_rank_allocates_the_full_parameters(folder):
    config = transformers.LlamaConfig(**{**models.LLAMA, "hidden_size": 128, "intermediate_size": 256})
    saved = shard(transformers.LlamaForCausalLM(config))
    dcp.save(get_model_state_dict(saved), checkpoint_id=folder)
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        with torch.device("meta"):
            model = transformers.LlamaForCausalLM(config)
        state = get_model_state_dict(shard(model).to_empty(device="cpu"))
        dcp.load(state, checkpoint_id=folder)
        set_model_state_dict(model, state)
        assert loadguard.audit(model, deep=True).ok
    events = sorted(profile.kineto_results.events(), key=lambda event: event.start_ns())
    peak = max(itertools.accumulate(event.nbytes() for event in events if event.name() == "[memory]"))
    full = sum(parameter.numel() * parameter.element_size() for parameter in model.parameters())
    assert 0.49 < peak / full < 0.7  # its half, and the shard that is being read


@pytest.mark.parametrize("load", [load_full, load_broadcast])
@pytest.mark.parametrize("absent", ["lm_head.weight", "model.embed_tokens.weight"])
@each_start
def test_one_name_of_a_tied_weight_is_enough(load, absent, start):
    model, eager = sharded("llama", start), models.eager("llama")
    load(model, eager, without=[absent])
    require_same_step(model, eager)


def test_a_second_load_after_a_step(folder):
    model = sharded("llama", "meta")
    load_broadcast(model, models.eager("llama"))
    step(model)
    model.zero_grad()
    eager = models.eager("llama")
    load_sharded(model, eager, folder)
    require_same_step(model, eager)


@pytest.mark.parametrize("cast_at", [0, 1, 2, 3], ids=["built", "sharded", "empty", "loaded"])
def test_a_cast_at_any_point(cast_at):
    model, eager = models.on_meta("llama"), models.eager("llama")
    stages = [shard, lambda model: model.to_empty(device="cpu"), lambda model: load_full(model, eager)]
    stages.insert(cast_at, lambda model: model.to(torch.bfloat16))
    for stage in stages:
        stage(model)
    require_same_step(model, eager.to(torch.bfloat16))


@pytest.mark.parametrize("kind", ["llama", "custom"])
def test_mixed_precision_keeps_buffers_in_full_precision(kind):
    model = sharded(kind, mp_policy=MixedPrecisionPolicy(param_dtype=torch.bfloat16, reduce_dtype=torch.float32))
    eager = models.eager(kind)
    load_broadcast(model, eager)
    require_same_step(model, eager, torch.bfloat16)


@each_model
@pytest.mark.parametrize("through_data", [False, True])
def test_the_users_own_initialisation_is_accepted(kind, through_data):
    model, eager = sharded(kind), models.build(kind)
    for parameter in (*model.parameters(), *eager.parameters()):
        torch.nn.init.constant_(parameter.data if through_data else parameter, 0.125)
    require_same_step(model, eager)


@pytest.mark.filterwarnings("ignore:DTensor random operators")
def test_transformers_own_initialisation_is_accepted():
    config = transformers.LlamaConfig(**{**models.LLAMA, "pad_token_id": None})
    with torch.device("meta"):
        model = transformers.LlamaForCausalLM(config)
    shard(model).to_empty(device="cpu").apply(model._init_weights)
    for name, parameter in model.named_parameters():
        if "norm" in name:  # older versions leave these to the constructor
            torch.nn.init.ones_(parameter)
    assert step(model).isfinite()
    assert loadguard.audit(model, deep=True).ok
    for have, want in zip(model.buffers(), transformers.LlamaForCausalLM(config).buffers(), strict=True):
        assert torch.equal(have, want)


@each_model
@pytest.mark.parametrize("layers", [True, False], ids=["by_layer", "root_only"])
def test_a_forgotten_load_raises_on_every_rank_before_any_collective(kind, layers):
    model, eager = sharded(kind, layers=layers), models.eager(kind)
    with Collectives() as collectives, pytest.raises(loadguard.LoadError, match="never loaded"):
        step(model)
    assert collectives.count == 0
    load_full(model, eager)
    require_same_step(model, eager)


def test_a_forgotten_load_raises_when_the_root_is_passed_by():
    model = sharded("custom")
    with Collectives() as collectives, pytest.raises(loadguard.LoadError, match="never loaded"):
        model.layers[0](torch.ones(4))
    assert collectives.count == 0


def test_a_model_left_on_meta_is_refused_by_fsdp_itself():
    with pytest.raises(RuntimeError, match="still on meta device"):
        step(sharded("llama", "meta"))


def test_torch_alone_trains_on_a_forgotten_load(stock):
    with stock():
        assert step(sharded("llama")).isnan()


@pytest.mark.parametrize("absent", ["model.norm.weight", "model.layers.1.mlp.up_proj.weight"])
@pytest.mark.parametrize("cast", [False, True], ids=["as_built", "cast"])
def test_one_absent_weight_is_named_on_every_rank(absent, cast):
    model = sharded("llama").to(torch.bfloat16 if cast else torch.float32)
    load_broadcast(model, models.eager("llama"), without=[absent])
    found = [None] * dist.get_world_size()
    dist.all_gather_object(found, names_in(loadguard.audit(model).findings))
    assert found == [{absent}] * dist.get_world_size()
    with pytest.raises(loadguard.LoadError) as error:
        step(model)
    assert names_in(error.value.findings) == {absent}


@each_start
def test_audit_names_the_weights_that_are_still_to_come(start):
    model = sharded("llama", start)
    assert names_in(loadguard.audit(model, deep=True).findings) >= set(dict(model.named_parameters()))


def test_a_deep_audit_reads_this_ranks_shard():
    model, eager = sharded("llama"), models.eager("llama")
    eager.model.norm.weight.data[-1] = torch.nan
    load_full(model, eager)
    expected = {"model.norm.weight"} if dist.get_rank() == 1 else set()
    assert names_in(loadguard.audit(model, deep=True).findings) == expected


def test_restore_repairs_a_model_that_was_sharded_before_install(stock):
    eager = models.eager("custom")
    with stock():
        model = sharded("custom")
        load_full(model, eager)
    loadguard.restore(model, lambda: models.build("custom"))
    require_same_step(model, eager)


def test_the_example_trains_the_model_that_it_saved(folder):
    example = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "fsdp.py"))
    torch.manual_seed(0)
    eager = example["build"]()
    dcp.save(eager.state_dict(), checkpoint_id=folder)
    model = example["load"](folder)
    require_same(model, eager)
    ids = torch.arange(16).view(2, 8)
    assert example["train_step"](model, ids) == eager(input_ids=ids, labels=ids).loss.item()


def emptied_first(kind):
    return shard(models.on_meta(kind).to_empty(device="cpu"))


@each_model
def test_a_forgotten_load_is_caught_when_to_empty_came_first(kind):
    with pytest.raises(loadguard.LoadError, match="never loaded"):
        step(emptied_first(kind))


@pytest.mark.parametrize("start", [sharded, emptied_first])
@each_load
def test_a_tie_that_was_saved_with_two_values_keeps_both_and_trains_both(start, load, folder):
    model, eager = start("llama"), models.eager("llama")
    eager.lm_head.weight = torch.nn.Parameter(eager.lm_head.weight.detach() * 2)
    load(model, eager, folder)
    require_same_step(model, eager)


def test_a_sharded_tower_that_nothing_calls_need_not_be_loaded():
    with torch.device("meta"):
        model = models.build("custom")
        model.spare = torch.nn.Linear(4, 4)
    eager = models.eager("custom")
    load_full(shard(model).to_empty(device="cpu"), eager, without=["spare"])
    assert torch.equal(models.loss_of(model, dist.get_rank()), models.loss_of(eager, dist.get_rank()))
