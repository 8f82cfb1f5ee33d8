"""A finished save is an ordinary one, and respects what else is in its folder."""

import errno
import logging
import os
import stat
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest

from tests.patches.saving.helpers import Kind, contents, links, llama, lora, pipeline, tiny, torch, transformers, vae

from loadguard.core.saving import locks, staging, weight_files  # isort: skip

pytestmark = pytest.mark.usefixtures("guarded")
LIBRARIES = ["transformers", "diffusers", "pipeline", "peft"]


def failing(number):
    return mock.Mock(side_effect=OSError(number, os.strerror(number)))


def modes(folder):
    return {str(path.relative_to(folder)): stat.S_IMODE(path.stat().st_mode) for path in folder.rglob("*")}


@pytest.mark.parametrize("library", LIBRARIES)
def test_the_files_and_their_modes_are_those_of_stock(library, tmp_path, stock):
    kind, umask = Kind(library), os.umask(0o027)
    try:
        for model in (kind.old, kind.new):
            model.save_pretrained(str(tmp_path / "guarded"))
        with stock():
            for model in (kind.old, kind.new):
                model.save_pretrained(str(tmp_path / "stock"))
    finally:
        os.umask(umask)
    assert contents(tmp_path / "guarded") == contents(tmp_path / "stock")
    assert modes(tmp_path / "guarded") == modes(tmp_path / "stock")


def test_a_stable_diffusion_pipeline_is_saved_over_the_folder_that_it_came_from(tmp_path):
    pytest.importorskip("diffusers")
    eager = tiny.stable_diffusion()
    eager.save_pretrained(tmp_path)
    loaded = type(eager).from_pretrained(tmp_path)
    tiny.trained(loaded.unet)
    loaded.save_pretrained(tmp_path)
    for name, model in tiny.components(type(eager).from_pretrained(tmp_path)).items():
        tiny.require_same(model, getattr(loaded if name == "unet" else eager, name))


@pytest.mark.parametrize("library", ["transformers", "diffusers"])
def test_other_variants_and_files_stay(library, tmp_path):
    kind = Kind(library)
    kind.old.save_pretrained(tmp_path, variant="ema", **kind.options("shards"))
    for name in ("model.bin", "model-notes.safetensors", "optimizer.bin", "adapter_model.safetensors"):
        (tmp_path / name).write_text("mine")
    others = {name: data for name, data in contents(tmp_path).items() if "config" not in name}
    for layout in ("shards", "single", "more shards"):
        kind.new.save_pretrained(tmp_path, **kind.options(layout))
        assert contents(tmp_path).items() >= others.items()


@pytest.mark.parametrize(
    ("name", "role", "variant"),
    [
        ("model.fp16-00001-of-00002.safetensors", "shard", "fp16"),
        ("diffusion_pytorch_model-00001-of-00002.fp16.safetensors", "shard", "fp16"),
        ("pytorch_model.bin.index.json", "index", None),
        ("model.safetensors.index.v1.5.json", "index", "v1.5"),
        ("diffusion_pytorch_model.safetensors.ema.index.json", "index", "ema"),
        ("model.backup.safetensors", "single", "backup"),
    ],
)
def test_each_way_of_naming_a_variant_is_known(name, role, variant):
    file = weight_files.parse(name)
    assert (file.role, file.variant) == (role, variant)


@pytest.mark.parametrize("layouts", [("single", "pickle"), ("pickle", "single")])
def test_one_model_can_be_saved_in_both_formats(layouts, tmp_path):
    model, kind = llama(tie_word_embeddings=True), Kind("transformers")
    for layout in layouts:
        model.save_pretrained(tmp_path, **kind.options(layout))
    assert {"model.safetensors", "pytorch_model.bin"} <= contents(tmp_path).keys()
    model.half().save_pretrained(tmp_path, **kind.options("pickle"))
    assert "model.safetensors" not in contents(tmp_path)


def test_replaced_files_keep_their_permissions_and_the_folder_stays_itself(tmp_path, monkeypatch):
    kind = Kind("transformers")
    kind.old.save_pretrained(tmp_path)
    (tmp_path / "config.json").chmod(0o600)
    (tmp_path / "model.safetensors").chmod(0o664)
    before = modes(tmp_path)
    monkeypatch.chdir(tmp_path)
    kind.new.save_pretrained(".")
    assert modes(tmp_path) == before
    assert kind.which(".") == "new"


def test_a_config_that_is_read_only_is_not_replaced(tmp_path, monkeypatch):
    kind = Kind("transformers")
    kind.old.save_pretrained(tmp_path)
    before = contents(tmp_path)
    monkeypatch.setattr(os, "access", lambda path, mode: False)  # root may write to any file
    with pytest.raises(PermissionError, match=r"config\.json"):
        kind.new.save_pretrained(tmp_path)
    assert contents(tmp_path) == before


def test_links_into_a_hub_cache_are_replaced_and_never_written_through(tmp_path):
    kind, blobs, snapshot = Kind("transformers"), tmp_path / "blobs", tmp_path / "snapshots" / "main"
    kind.old.save_pretrained(blobs, **kind.options("shards"))
    snapshot.mkdir(parents=True)
    for blob in blobs.iterdir():
        (snapshot / blob.name).symlink_to(f"../../blobs/{blob.name}")
    cached, linked, replace = contents(blobs), links(snapshot), os.replace

    def fail_to_turn(source, target):
        return failing(errno.EIO)() if ".lg-" in target else replace(source, target)

    with mock.patch("os.replace", fail_to_turn), pytest.raises(OSError, match="Input/output"):
        kind.new.save_pretrained(snapshot)
    assert links(snapshot) == linked
    kind.new.save_pretrained(snapshot)
    assert (contents(blobs), links(snapshot), kind.which(snapshot)) == (cached, {}, "new")


def test_a_folder_and_a_component_may_be_links(tmp_path):
    kind = Kind("pipeline")
    kind.old.save_pretrained(tmp_path / "real")
    (tmp_path / "real" / "unet").rename(tmp_path / "unet")
    (tmp_path / "real" / "unet").symlink_to("../unet")
    (tmp_path / "link").symlink_to("real")
    kind.new.save_pretrained(tmp_path / "link")
    assert kind.which(tmp_path / "real") == "new"
    assert links(tmp_path) == {"link": "real", "real/unet": "../unet"}


def test_a_file_that_a_live_model_has_mapped_is_not_written_to(tmp_path):
    kind = Kind("diffusers")
    kind.old.save_pretrained(tmp_path, safe_serialization=False)
    live = vae()
    live.load_state_dict(torch.load(tmp_path / "diffusion_pytorch_model.bin", mmap=True), assign=True)
    vae().save_pretrained(tmp_path, safe_serialization=False)
    tiny.require_same(live, kind.old)


@pytest.mark.parametrize("library", LIBRARIES)
@pytest.mark.parametrize("lacking", [["os.rename", "os.replace"], ["os.replace"], ["fcntl.flock"]], ids=" ".join)
def test_a_file_system_without_renames_or_locks_gets_an_ordinary_save(library, lacking, tmp_path, monkeypatch):
    kind = Kind(library)
    kind.old.save_pretrained(str(tmp_path))
    for name in lacking:
        monkeypatch.setattr(name, failing(errno.ENOSYS))
    kind.new.save_pretrained(str(tmp_path), **kind.options("shards" if library == "transformers" else "single"))
    assert kind.which(tmp_path) == "new"
    assert not list(tmp_path.rglob(".*"))


def test_saves_that_overlap_end_as_one_of_them(tmp_path):
    kind, together = Kind("transformers"), threading.Barrier(2)

    def save(model, layout):
        for _ in range(3):
            together.wait(30)
            model.save_pretrained(tmp_path, **kind.options(layout))
            together.wait(30)
            assert kind.which(tmp_path) != "a mix"

    with ThreadPoolExecutor(2) as pool:
        list(pool.map(save, (kind.old, kind.new), ("more shards", "shards")))
    assert not list(tmp_path.glob(".*"))


def test_a_lock_that_another_program_holds_on_the_folder_is_not_waited_for(tmp_path, monkeypatch):
    fcntl, kind = pytest.importorskip("fcntl"), Kind("transformers")
    monkeypatch.setattr(locks, "_FOREIGN_POLLS", 5)
    fcntl.flock(folder := os.open(tmp_path, os.O_RDONLY), fcntl.LOCK_EX)
    kind.new.save_pretrained(tmp_path)
    os.close(folder)
    assert kind.which(tmp_path) == "new"


def test_a_save_of_another_host_is_cleared_only_once_it_is_idle(tmp_path):
    other = tmp_path / f"{staging.PREFIX}{'0' * 8}-{'1' * 12}"
    llama().save_pretrained(tmp_path)
    other.mkdir()
    llama().save_pretrained(tmp_path)
    assert other.exists()
    os.utime(other, (time.time() - 3600,) * 2)
    llama().save_pretrained(tmp_path)
    assert not list(tmp_path.glob(".*"))


def test_a_subclass_writes_its_own_files_to_the_real_folder(tmp_path):
    class Model(transformers.LlamaForCausalLM):
        def save_pretrained(self, folder, **options):
            Path(folder, "before.txt").write_text("mine")
            super().save_pretrained(folder, **options)
            Path(folder, "after.txt").write_text(Path(folder, "config.json").read_text())

    llama().save_pretrained(tmp_path)
    Model(llama().config).save_pretrained(tmp_path)
    assert {"before.txt", "after.txt", "model.safetensors"} <= contents(tmp_path).keys()


def test_a_save_function_of_the_users_gets_the_real_path_and_may_write_later(tmp_path):
    kind, later = Kind("transformers"), []
    kind.old.save_pretrained(tmp_path)
    before = contents(tmp_path)["model.safetensors"]
    kind.new.save_pretrained(tmp_path, save_function=lambda state, path: later.append(path), **kind.options("pickle"))
    assert later == [str(tmp_path / "pytorch_model.bin")]
    assert contents(tmp_path)["model.safetensors"] == before


def test_a_rank_that_is_not_the_main_one_writes_what_stock_does(tmp_path, stock):
    model = llama()
    model.save_pretrained(tmp_path / "guarded", is_main_process=False)
    with stock():
        model.save_pretrained(tmp_path / "stock", is_main_process=False)
    assert contents(tmp_path / "guarded") == contents(tmp_path / "stock")


def test_a_rank_with_an_empty_state_dict_leaves_the_weights_alone(tmp_path):
    llama().save_pretrained(tmp_path)
    before = contents(tmp_path)
    llama().save_pretrained(tmp_path, is_main_process=False, state_dict={})
    assert contents(tmp_path) == before


def test_the_readme_of_an_adapter_is_updated_and_named_adapters_get_their_folders(tmp_path):
    model = lora(llama())
    model.add_adapter("second", model.peft_config["default"])
    model.save_pretrained(str(tmp_path))
    (tmp_path / "README.md").write_text("---\nlicense: mit\n---\nMy own words.\n")
    model.save_pretrained(str(tmp_path))
    assert all(text in (tmp_path / "README.md").read_text() for text in ("My own words.", "PEFT"))
    assert (tmp_path / "second" / "adapter_model.safetensors").is_file()


def test_bad_arguments_get_the_librarys_own_answer(tmp_path):
    (tmp_path / "file").write_text("mine")
    assert llama().save_pretrained(tmp_path / "file") is None
    with pytest.raises(NotADirectoryError):
        llama().save_pretrained(tmp_path / "file" / "inner")
    with pytest.raises(TypeError, match="multiple values"):
        llama().save_pretrained(tmp_path, save_directory=tmp_path)
    assert contents(tmp_path) == {"file": b"mine"}


def test_the_log_names_the_real_folder(tmp_path):
    lines, logger = [], logging.getLogger("transformers")
    handler = logging.Handler()
    handler.emit = lambda record: lines.append(record.getMessage())
    level = logger.level
    llama().save_pretrained(tmp_path)
    logger.setLevel(logging.INFO)
    with mock.patch.object(logger, "handlers", [handler]):
        llama().save_pretrained(tmp_path)
    logger.setLevel(level)
    assert f"Model weights saved in {tmp_path / 'model.safetensors'}" in lines
    assert not handler.filters


@pytest.fixture
def hub(monkeypatch):
    """Stands in for the hub's API, and notes the repository and the files that it is sent."""
    import huggingface_hub

    seen = SimpleNamespace(repo=None, files=None)

    def create_repo(repo_id, **options):
        seen.repo = repo_id
        return SimpleNamespace(repo_id=f"me/{repo_id}")

    def create_commit(operations, **options):
        seen.files = {each.path_in_repo: Path(each.path_or_fileobj).read_bytes() for each in operations}

    def upload_folder(folder_path, **options):
        seen.files = contents(folder_path)

    api = SimpleNamespace(create_repo=create_repo, create_commit=create_commit, upload_folder=upload_folder)
    modules = ["utils.hub", "modeling_utils", "utils.hub_utils", "models.modeling_utils", "pipelines.pipeline_utils"]
    for name in modules:
        module = pytest.importorskip(f"{'transformers' if name in modules[:2] else 'diffusers'}.{name}")
        for attribute, value in {**vars(api), "hf_api": lambda: api}.items():
            monkeypatch.setattr(module, attribute, value, raising=False)
    seen.card = mock.Mock(side_effect=lambda *args, **options: huggingface_hub.ModelCard("---\ntags: []\n---\nCard"))
    monkeypatch.setattr(huggingface_hub.ModelCard, "load", seen.card)
    return seen


@pytest.mark.parametrize("build", [llama, vae, pipeline])
def test_push_to_hub_sends_what_stock_sends(build, tmp_path, hub, stock):
    model = build()

    def push(folder):
        build().save_pretrained(folder)
        for file in folder.rglob("*"):
            os.utime(file, (1e9, 1e9))
        (folder / "notes.txt").write_text("mine")
        model.save_pretrained(str(folder), push_to_hub=True)
        return hub.repo, hub.files, contents(folder)

    guarded = push(tmp_path / "guarded" / "name")
    with stock():
        assert guarded == push(tmp_path / "stock" / "name")


@pytest.mark.parametrize("library", ["transformers", "diffusers"])
def test_the_model_is_saved_even_if_the_hub_then_fails(library, tmp_path, hub):
    kind, hub.card.side_effect = Kind(library), ConnectionError
    kind.old.save_pretrained(tmp_path)
    with pytest.raises(ConnectionError):
        kind.new.save_pretrained(str(tmp_path), push_to_hub=True)
    assert kind.which(tmp_path) == "new"
