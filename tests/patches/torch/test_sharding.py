"""Each rank's slice of a materialized model, for more ranks than a test can start.

The process group is torch's fake one. tests/fsdp has real ranks.
"""

import pytest

import loadguard

torch = pytest.importorskip("torch", minversion="2.7")
nn = torch.nn

from torch.distributed.fsdp import fully_shard  # noqa: E402
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor, init_device_mesh  # noqa: E402
from torch.distributed.tensor.parallel import (  # noqa: E402
    ColwiseParallel,
    RowwiseParallel,
    SequenceParallel,
    parallelize_module,
)

from loadguard.reproductions.ranks import as_rank  # noqa: E402
from loadguard.reproductions.tiny import on_meta  # noqa: E402

pytestmark = pytest.mark.usefixtures("guarded")


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down, self.norm, self.gate = nn.Linear(6, 14), nn.Linear(14, 6), nn.LayerNorm(6), nn.Linear(6, 1)
        self.down.weight.data.mul_(0.1)
        nn.init.normal_(self.norm.weight)
        self.register_buffer("copy", self.gate.weight.detach().flatten().clone())
        self.register_buffer("steps", torch.arange(7.0), persistent=False)


def mesh_of(*shape):
    """DTensor caches meshes, with this rank's place in them, by their shape and names."""
    names = tuple(f"{dim} of rank {torch.distributed.get_rank()}" for dim in range(len(shape)))
    return init_device_mesh("cpu", shape, mesh_dim_names=names)


def fsdp(model):
    return fully_shard(model, mesh=mesh_of(6))


def by_columns(model):
    mesh = mesh_of(3, 2)
    return fully_shard(model, mesh=mesh, shard_placement_fn=lambda weight: Shard(weight.dim() - 1))


def tensor_parallel(model, mesh=None):
    mesh = mesh or mesh_of(6)
    for name in ("copy", "steps"):
        setattr(model, name, distribute_tensor(getattr(model, name), mesh, [Shard(0)], src_data_rank=None))
    plan = {"up": ColwiseParallel(), "down": RowwiseParallel(), "norm": SequenceParallel()}
    return parallelize_module(model, mesh, plan, src_data_rank=None)


def both(model):
    mesh = mesh_of(3, 2)
    data, tensor = (mesh[name] for name in mesh.mesh_dim_names)
    return fully_shard(tensor_parallel(model, tensor), mesh=data)


def inside_the_context(model):
    mesh = mesh_of(6)
    with torch.device("meta"):
        return fully_shard(model, mesh=mesh)


def local_tensors(model):
    tensors = (*model.named_parameters(), *model.named_buffers())
    return {name: tensor.to_local() if isinstance(tensor, DTensor) else tensor for name, tensor in tensors}


@pytest.mark.parametrize("rank", [0, 3, 5])
@pytest.mark.parametrize("shard", [fsdp, by_columns, tensor_parallel, both])
@pytest.mark.parametrize("then", [lambda m: m, lambda m: m.bfloat16(), lambda m: m.to_empty(device="cpu")])
def test_a_rank_has_what_sharding_the_whole_model_gives_it(rank, shard, then):
    with as_rank(rank, 6):
        model = loadguard.materialize(then(shard(on_meta(Net))), "cpu", seed=1)
        expected = shard(loadguard.materialize(on_meta(Net), "cpu", seed=1)).to(model.up.weight.dtype)
        torch.testing.assert_close(local_tensors(model), local_tensors(expected), rtol=0, atol=0)


@pytest.mark.parametrize("start", [inside_the_context, lambda model: fsdp(model.to_empty(device="cpu"))])
def test_other_orders(start):
    with as_rank(1, 6):
        model = loadguard.materialize(start(on_meta(Net)), "cpu", seed=1)
        expected = fsdp(loadguard.materialize(on_meta(Net), "cpu", seed=1))
        torch.testing.assert_close(local_tensors(model), local_tensors(expected), rtol=0, atol=0)


def test_a_write_after_sharding_is_refused():
    with as_rank(0, 6):
        model = fsdp(on_meta(Net))
        nn.init.zeros_(model.up.weight)
        with pytest.raises(loadguard.LoadError, match=r"up\.weight.*before sharding"):
            loadguard.materialize(model, "cpu", seed=1)


def test_shards_that_a_constructor_makes_itself_are_filled_unless_they_are_random():
    def build(make, placement):
        return nn.ParameterList([DTensor.from_local(make(2), mesh, [placement], run_check=False)])

    with as_rank(1, 2):
        mesh = mesh_of(2)
        assert loadguard.materialize(on_meta(lambda: build(torch.ones, Shard(0))), "cpu")[0].to_local().eq(1).all()
        assert loadguard.materialize(on_meta(lambda: build(torch.randn, Replicate())), "cpu")[0].to_local().any()
        with pytest.raises(loadguard.LoadError):
            loadguard.materialize(on_meta(lambda: build(torch.randn, Shard(0))), "cpu")
