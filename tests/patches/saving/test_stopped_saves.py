"""Wherever a save is stopped, its folder holds the old model or the new one."""

import errno
import itertools
import os
import random
import shutil
import signal
import time

import pytest

from tests.patches.saving.helpers import Kind, before_each_file_operation, contents, links, llama

from loadguard.core.saving.staging import clear_leftovers  # isort: skip

pytestmark = pytest.mark.usefixtures("guarded")

OVER = [
    *itertools.product(
        ["transformers", "diffusers"], ["single", "shards", "more shards", "pickle"], ["single", "shards"]
    ),
    ("transformers", "single", "pickle"),
    ("pipeline", "single", "single"),
    ("pipeline", "single", "shards"),
    ("peft", "single", "single"),
    ("peft", "single", "pickle"),
    ("peft", "pickle", "single"),
]


@pytest.mark.parametrize(("library", "older", "layout"), OVER)
def test_a_kill_before_any_file_operation_leaves_one_whole_model(library, older, layout, tmp_path, stock):
    """A copy of the folder at that moment is what the kill would leave. The libraries alone load it."""
    kind, folder, copies = Kind(library), tmp_path / "model", []
    options = kind.options(layout)
    kind.old.save_pretrained(str(folder), **kind.options(older))
    (folder / "notes.txt").write_text("mine")
    before = contents(folder, hidden=False)

    def copy(event):
        copies.append(shutil.copytree(folder, tmp_path / str(len(copies)), symlinks=True, copy_function=os.link))

    with before_each_file_operation(folder, copy, reads=False):
        kind.new.save_pretrained(str(folder), **options)
    after = contents(folder, hidden=False)
    seen = [contents(left, hidden=False) for left in copies]
    turn = seen.index(after)
    assert seen == [before] * turn + [after] * (len(seen) - turn)
    with stock():
        assert [kind.which(left) for left in (*copies[turn - 1 : turn + 1], folder)] == ["old", "new", "new"]
    for left, visible in zip(copies, seen, strict=True):
        clear_leftovers(str(left))
        assert contents(left, hidden=False) == visible
        assert not links(left)
        assert not list(left.rglob(".*"))
    assert not links(folder)
    assert not list(folder.rglob(".*"))


def test_a_first_save_that_was_killed_is_cleared_by_the_next(tmp_path):
    model = llama()
    model.save_pretrained(tmp_path, max_shard_size="5KB")
    (tmp_path / "model.safetensors.index.json").unlink()
    unfinished = max(tmp_path.glob("model-*")).rename(tmp_path / ".tmpAb3dE9")  # safetensors' own name for it
    os.utime(unfinished, (time.time() - 5,) * 2)
    model.save_pretrained(tmp_path)
    assert sorted(contents(tmp_path)) == ["config.json", "generation_config.json", "model.safetensors"]


@pytest.mark.parametrize(
    ("layout", "error"),
    [("shards", OSError(errno.ENOSPC, "full")), ("single", KeyboardInterrupt())],
    ids=["full disk", "ctrl-c"],
)
def test_an_error_at_any_file_operation_leaves_one_whole_model(layout, error, tmp_path):
    kind = Kind("transformers")
    kind.old.save_pretrained(tmp_path / "old", **kind.options("shards"))
    kind.new.save_pretrained(tmp_path / "new", **kind.options(layout))
    old, new, outcomes = contents(tmp_path / "old"), contents(tmp_path / "new"), set()
    for failing in itertools.count():
        folder, count = shutil.copytree(tmp_path / "old", tmp_path / f"try-{failing}"), itertools.count()

        def fail(event, count=count, failing=failing):
            if next(count) == failing:
                raise error

        try:
            with before_each_file_operation(folder, fail, reads=False):
                kind.new.save_pretrained(folder, **kind.options(layout))
        except type(error):
            assert contents(folder, hidden=False) in (old, new)
        else:
            assert contents(folder, hidden=False) == new
        assert not links(folder)
        outcomes.add(contents(folder, hidden=False) == new)
        if next(count) <= failing:
            break
    assert outcomes == {False, True}


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.filterwarnings("ignore:This process .* is multi-threaded")
def test_processes_that_are_killed_leave_one_whole_model_and_the_next_save_clears_up(tmp_path, stock):
    kind, folder, chance = Kind("transformers"), tmp_path / "model", random.Random(0)
    saves = [(kind.old, kind.options("more shards")), (kind.new, kind.options("shards")), (kind.new, {})]
    kind.old.save_pretrained(folder)
    left = []
    for number in range(int(os.environ.get("LOADGUARD_TEST_KILLS", "8"))):
        ready, say_ready = os.pipe()
        if (child := os.fork()) == 0:
            try:
                for model, options in itertools.cycle(saves):
                    model.save_pretrained(folder, **options)
                    os.write(say_ready, b".")
            finally:
                os._exit(1)
        os.close(say_ready)
        assert os.read(ready, 1)
        time.sleep(chance.uniform(0, 0.04))
        os.kill(child, signal.SIGKILL)
        assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == -signal.SIGKILL
        os.close(ready)
        left.append(shutil.copytree(folder, tmp_path / str(number), symlinks=True))
    with stock():
        assert {kind.which(copy) for copy in left} <= {"old", "new"}
    assert any(list(copy.glob(".*")) for copy in left)
    for copy in left:
        kind.new.save_pretrained(copy)
        assert sorted(contents(copy)) == ["config.json", "generation_config.json", "model.safetensors"]


@pytest.mark.parametrize("missing", ["symlink", "link"])
def test_without_links_a_kill_never_leaves_a_mix_that_loads(missing, tmp_path, monkeypatch):
    old, new, seen = llama(), llama(), []
    old.save_pretrained(tmp_path, max_shard_size="5KB")
    before = contents(tmp_path)

    def unsupported(*args, **kwargs):
        raise OSError(errno.EPERM, "Operation not permitted")

    monkeypatch.setattr(os, missing, unsupported)
    with before_each_file_operation(tmp_path, lambda event: seen.append(contents(tmp_path, hidden=False))):
        new.save_pretrained(tmp_path, max_shard_size="5KB")
    after = contents(tmp_path)
    assert after.keys() == before.keys()
    assert after != before
    assert all(files in (before, after) or "model.safetensors.index.json" not in files for files in seen)
