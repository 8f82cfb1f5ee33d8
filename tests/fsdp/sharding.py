"""Sharding a model, the ways to load one, and comparing it with an eager model."""

import copy

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict, set_model_state_dict
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor

import loadguard
from loadguard.reproductions import tiny
from tests.fsdp import models


def shard(model, *, layers=True, **options):
    for stack in [module for module in model.modules() if layers and isinstance(module, nn.ModuleList)]:
        for layer in stack:
            fully_shard(layer, **options)
    scalars = {parameter for parameter in model.parameters() if parameter.dim() == 0}  # FSDP cannot shard them
    return fully_shard(model, ignored_params=scalars, **options)


def load_sharded(model, eager, folder):
    dcp.save(get_model_state_dict(shard(copy.deepcopy(eager))), checkpoint_id=folder)
    state = get_model_state_dict(model)
    dcp.load(state, checkpoint_id=folder)
    set_model_state_dict(model, state)


def load_full(model, eager, folder=None, without=()):
    state = {key: value.clone() for key, value in eager.state_dict().items() if key not in without}
    set_model_state_dict(model, state, options=StateDictOptions(full_state_dict=True, strict=not without))


def load_broadcast(model, eager, folder=None, without=()):
    state = {key: value.clone() for key, value in eager.state_dict().items() if key not in without}
    options = StateDictOptions(full_state_dict=True, broadcast_from_rank0=True, strict=not without)
    set_model_state_dict(model, state if dist.get_rank() == 0 else {}, options=options)


def gathered(model):
    """A stand-in that holds the whole tensors, under the same names and shared in the same way."""
    whole, result = {}, nn.Module()
    for name, tensor in tiny.tensors_of(model).items():
        if id(tensor) not in whole:
            is_shard = isinstance(tensor, DTensor) and not tensor.is_meta
            whole[id(tensor)] = tensor.detach().full_tensor() if is_shard else tensor
        result._buffers[name] = whole[id(tensor)]
    return result


def require_same(model, eager):
    tiny.require_same(gathered(model), eager)
    assert loadguard.audit(model, deep=True).ok


def step(model):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.5, foreach=False)
    loss = models.loss_of(model, dist.get_rank())
    loss.backward()
    for parameter in model.parameters():
        if not isinstance(parameter, DTensor):  # FSDP averages only what it shards
            dist.all_reduce(parameter.grad)
            parameter.grad /= dist.get_world_size()
    optimizer.step()
    return loss


def require_same_step(model, eager, compute_dtype=None):
    """The model is the eager one, bit for bit, before and after a training step, and nothing of loadguard is on it."""
    require_same(model, eager)
    loss = step(model)
    losses = models.step_in_one_process(eager, dist.get_world_size(), compute_dtype)
    require_same(model, eager)
    assert torch.equal(loss, losses[dist.get_rank()])
    hooks = [hook for module in model.modules() for hook in module._forward_pre_hooks.values()]
    assert not [hook for hook in hooks if hook.__module__.startswith("loadguard")]


class Collectives:
    """Counts in the process groups themselves, where no torch mode can hide a call."""

    def __enter__(self):
        self.count = -self._total()
        return self

    def __exit__(self, *_):
        self.count += self._total()

    @staticmethod
    def _total():
        return sum(group._get_sequence_number_for_group() for group in dist.distributed_c10d._world.pg_map)
