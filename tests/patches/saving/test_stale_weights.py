"""A folder with both a single file and shards."""

import os
import shutil

import pytest

import loadguard
from tests.patches.saving.helpers import Kind, llama, tiny, torch

pytestmark = pytest.mark.usefixtures("guarded")


def save_both(tmp_path, *saves):
    """Each save's files are a second newer than those before."""
    for number, (model, options) in enumerate(saves):
        model.save_pretrained(tmp_path / str(number), **options)
        for file in (tmp_path / str(number)).iterdir():
            os.utime(file, (1e9 + number,) * 2)
        shutil.copytree(tmp_path / str(number), tmp_path / "both", dirs_exist_ok=True)
    return tmp_path / "both"


@pytest.mark.parametrize(
    ("library", "older", "newer"), [("transformers", "single", "shards"), ("diffusers", "shards", "single")]
)
def test_the_older_save_is_refused_where_the_loader_prefers_it_and_only_there(library, older, newer, tmp_path):
    kind = Kind(library)
    folder = save_both(tmp_path / "a", (kind.old, kind.options(older)), (kind.new, kind.options(newer)))
    with pytest.raises(loadguard.LoadError, match="a later save with other weights"):
        kind.load(folder)
    folder = save_both(tmp_path / "b", (kind.old, kind.options(newer)), (kind.new, kind.options(older)))
    assert kind.which(folder) == "new"


def test_a_variant_in_a_subfolder_is_refused_and_can_be_allowed(tmp_path):
    old, new = llama(), llama()
    save_both(tmp_path, (old, {"variant": "ema"}), (new, {"variant": "ema", "max_shard_size": "8KB"}))
    for root in (tmp_path, str(tmp_path)):
        with pytest.raises(loadguard.LoadError, match=r"model\.ema\.safetensors"):
            type(old).from_pretrained(root, subfolder="both", variant="ema")
    with loadguard.allow("model.ema.safetensors"):
        tiny.require_same(type(old).from_pretrained(tmp_path / "both", variant="ema"), old)


def test_one_model_in_two_layouts_and_dtypes_loads(tmp_path):
    model, half = llama(), llama()
    half.load_state_dict(model.state_dict())
    folder = save_both(tmp_path, (model, {}), (half.to(torch.bfloat16), {"max_shard_size": "4KB"}))
    tiny.require_same(type(model).from_pretrained(folder, torch_dtype=torch.float32), model)


def test_an_index_whose_shards_are_gone_is_no_later_save(tmp_path):
    model = llama()
    folder = save_both(tmp_path, (model, {}), (llama(), {"max_shard_size": "8KB"}))
    min(folder.glob("model-*")).unlink()
    tiny.require_same(type(model).from_pretrained(folder), model)
