"""Every rank calls `save_pretrained` on a folder that holds an older model."""

import pytest

from tests.patches.saving.helpers import Kind, contents, tiny, torch, transformers

dist = torch.distributed


def older_save(kind, folder):
    if dist.get_rank() == 0:
        kind.old.save_pretrained(str(folder))
    dist.barrier()


@pytest.mark.parametrize("library", ["transformers", "diffusers"])
@pytest.mark.parametrize("names_the_main_one", [False, True])
def test_ranks_that_save_together_leave_the_new_model(library, names_the_main_one, folder):
    kind = Kind(library)
    options = kind.options("shards") | ({"is_main_process": dist.get_rank() == 0} if names_the_main_one else {})
    older_save(kind, folder)
    kind.new.save_pretrained(folder, **options)
    dist.barrier()
    assert kind.which(folder) == "new"
    assert not list(folder.glob(".*"))


def test_a_rank_that_finishes_alone_leaves_a_whole_model(folder):
    kind = Kind("transformers")
    older_save(kind, folder)
    if dist.get_rank() == 1:
        kind.new.save_pretrained(folder, is_main_process=False)
    dist.barrier()
    assert kind.which(folder) in ("old", "new")


@pytest.mark.parametrize("library", ["transformers", "peft"])
def test_the_empty_state_dict_of_another_rank_replaces_nothing(library, folder):
    kind = Kind(library)
    older_save(kind, folder)
    before = contents(folder)
    dist.barrier()
    if dist.get_rank() == 1:
        kind.new.save_pretrained(str(folder), state_dict={})
    dist.barrier()
    assert contents(folder) == before


def test_a_sharded_model_is_in_its_folder_when_any_rank_returns(folder):
    if not hasattr(transformers.PreTrainedModel, "barrier_after_gathered_checkpoint_save"):
        pytest.skip("this version does not wait for the other ranks")
    kind = Kind("transformers")
    if dist.get_rank() == 0:
        kind.new.save_pretrained(folder / "first")
    older_save(kind, folder / "saved")
    sharding = transformers.distributed.DistributedConfig(tp_size=2)
    type(kind.new).from_pretrained(folder / "first", distributed_config=sharding).save_pretrained(folder / "saved")
    assert not list((folder / "saved").glob(".*"))
    tiny.require_same(kind.load(folder / "saved"), kind.new)
