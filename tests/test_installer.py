import copy
import functools
import itertools
import json
import os
import pickle
import subprocess
import sys
import warnings
from concurrent.futures import ThreadPoolExecutor
from importlib.util import find_spec

import pytest
import wrapt

import loadguard
from loadguard.catalogue import LIBRARIES, PATCHES, library_of, within

torch = pytest.importorskip("torch")
Module = torch.nn.Module


def python(code):
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    return done.stdout.split()


def targets_now():
    found = {}
    for patch in PATCHES.values():
        for target in (target for target in patch.targets if not target.is_temporary):
            owner = sys.modules.get(target.module)
            *path, name = target.path.split(".")
            for part in path:
                owner = getattr(owner, part, None)
            found[target.module, target.path] = getattr(owner, "__dict__", {}).get(name)
    return found


def test_install_imports_no_library_and_patches_them_when_they_come():
    assert python(
        "import sys, loadguard; loadguard.install(strict=True); loadguard.install()\n"
        "print(sorted({'torch', 'transformers', 'packaging', 'numpy'} & set(sys.modules)))\n"
        "print(*set(loadguard.status().values()))\n"
        "import torch; print(loadguard.status()['to-empty'])"
    ) == ["[]", "pending", "active"]


def test_a_hook_that_fires_after_uninstall_does_nothing():
    assert python(
        "import loadguard; loadguard.install(); loadguard.uninstall(); import torch\n"
        "print(hasattr(torch.nn.Module.to_empty, '__wrapped__'))\n"
        "loadguard.install(); print(loadguard.status()['to-empty'])"
    ) == ["False", "active"]


def test_uninstall_puts_the_original_objects_back_also_under_their_aliases():
    accelerate = pytest.importorskip("accelerate")
    pytest.importorskip("transformers.modeling_utils")
    pytest.importorskip("diffusers.models.modeling_utils")
    loadguard.install()
    loadguard.uninstall()
    before, alias = targets_now(), accelerate.dispatch_model
    loadguard.install(strict=True)
    once = targets_now()
    loadguard.install(strict=True)
    assert all(now is once[key] for key, now in targets_now().items())
    assert accelerate.dispatch_model is not alias
    assert set(loadguard.status().values()) <= {"active", "not needed", "pending"}
    loadguard.uninstall()
    assert [key for key, now in targets_now().items() if now is not before[key]] == []
    assert accelerate.dispatch_model is alias


def test_only_skip_and_the_environment_select_patches(monkeypatch):
    loadguard.install(only=["to-empty"])
    assert {name for name, state in loadguard.status().items() if state != "skipped"} == {"to-empty", "meta-record"}
    monkeypatch.setenv("LOADGUARD_SKIP", " To-Empty, ")
    loadguard.install(skip="meta-load")
    named = {name for name, state in loadguard.status().items() if state == "skipped" and not state.detail}
    assert named == {"to-empty", "meta-load"}
    monkeypatch.setenv("LOADGUARD_SKIP", "all")
    loadguard.install()
    assert set(loadguard.status().values()) == {"skipped"}


def test_an_unknown_id_lists_the_known_ones():
    with pytest.raises(ValueError, match=r"'to-emtpy'.*to-empty"):
        loadguard.install(skip=["to-emtpy"])


def meta_buffer_survives():
    with torch.device("meta"):
        module = Module()
        module.register_buffer("steps", torch.arange(1.0, 50) / 7, persistent=False)
    return torch.equal(module.to_empty(device="cpu").steps, torch.arange(1.0, 50) / 7)


@pytest.mark.parametrize("style", ["wrapt", "closure"])
def test_someone_elses_wrapper_keeps_working(guarded, style):
    original, calls = vars(Module)["to_empty"].__wrapped__, []
    ours = vars(Module)["to_empty"]
    if style == "wrapt":
        wrapt.wrap_function_wrapper(Module, "to_empty", lambda f, _, a, k: calls.append(1) or f(*a, **k))
    else:
        Module.to_empty = functools.wraps(ours)(lambda *a, **k: calls.append(1) or ours(*a, **k))
    try:
        assert loadguard.status()["to-empty"] == "active"
        assert meta_buffer_survives()
        loadguard.uninstall()
        assert not meta_buffer_survives()
        assert len(calls) == 2
    finally:
        Module.to_empty = original


def test_a_replaced_wrapper_is_reported(guarded):
    Module.to_empty = vars(Module)["to_empty"].__wrapped__
    assert loadguard.status()["to-empty"] == "displaced"
    assert "Module.to_empty" in loadguard.status()["to-empty"].detail


def test_a_target_that_does_not_fit_warns_once_and_raises_when_strict(monkeypatch):
    monkeypatch.setattr(Module, "to_empty", lambda self, where: self)
    monkeypatch.setattr("loadguard.installer._warned", set())
    half = Module.half
    with warnings.catch_warnings(record=True) as seen:
        warnings.simplefilter("always")
        loadguard.install()
        loadguard.install()
    assert len(seen) == 1
    assert "to-empty" in str(seen[0].message)
    assert (loadguard.status()["to-empty"], loadguard.status()["meta-load"]) == ("failed", "active")
    assert Module.half is half
    with pytest.raises(loadguard.LoadError, match="takes no device"):
        loadguard.install(strict=True)


def test_from_pretrained_stays_guarded_when_it_is_rebuilt_from_its_function(guarded, tmp_path):
    base = pytest.importorskip("transformers").PreTrainedModel
    from loadguard.reproductions import pretrained_tensors

    loadguard.install()
    ours = vars(base)["from_pretrained"]
    base.from_pretrained = classmethod(base.from_pretrained.__func__)
    try:
        pretrained_tensors.reproduce(tmp_path)
        assert loadguard.status()["pretrained-tensors"] == "active"
    finally:
        base.from_pretrained = ours


def test_development_and_local_builds_count_as_their_release():
    assert within("5.0.0.dev0", ">=5")
    assert not within("5.0.0rc1", "<5")
    assert within("2.13.0+cpu", "<=2.13.0")


def test_the_catalogue_refers_only_to_what_it_has():
    for patch in PATCHES.values():
        assert set(patch.needs) <= set(PATCHES)
        assert {library_of(target.module).name for target in patch.targets} | set(patch.affected) <= set(LIBRARIES)


NEEDS = [(patch.id, need) for patch in PATCHES.values() for need in patch.needs]


@pytest.mark.parametrize(("patch_id", "need"), NEEDS)
def test_a_patch_is_skipped_with_one_that_it_builds_on(patch_id, need):
    loadguard.install(skip=need)
    state = loadguard.status()[patch_id]
    assert (state, state.detail) == ("skipped", f"it builds on {need}, which is skipped")


def test_a_patch_fails_with_one_that_it_builds_on(monkeypatch):
    monkeypatch.delattr(torch.random, "_seed_custom_device")
    monkeypatch.setattr("loadguard.installer._warned", set())
    to_empty = Module.to_empty
    with pytest.warns(RuntimeWarning, match="meta-record"):
        loadguard.install()
    state = loadguard.status()["to-empty"]
    assert (state, state.detail) == ("failed", "it builds on meta-record, which has failed")
    assert Module.to_empty is to_empty
    assert loadguard.status()["state-dict-keys"] == "active"


def test_each_function_has_one_wrapper():
    wrappers = {}
    for target in (target for patch in PATCHES.values() for target in patch.targets if not target.is_temporary):
        wrappers.setdefault((target.module, target.path), set()).add(target.wrapper)
    assert {place: names for place, names in wrappers.items() if len(names) > 1} == {}


def test_wrapped_functions_pickle_by_name_and_copy(guarded):
    for library in ("accelerate", "transformers.modeling_utils", "diffusers.models.modeling_utils", "peft"):
        pytest.importorskip(library)
    functions = [found for (_, path), found in targets_now().items() if "." not in path and found is not None]
    assert any(hasattr(function, "__wrapped__") for function in functions)
    for function in functions:
        assert pickle.loads(pickle.dumps(function)) is copy.deepcopy(function) is function


def test_a_program_without_transformers_or_diffusers_has_none_of_their_patches():
    assert python(
        "import loadguard; loadguard.install(strict=True); import torch\n"
        "print(*(name for name, state in loadguard.status().items() if state == 'active'))\n"
        "print(*(hasattr(f, '__wrapped__') for f in (torch.nn.Module.__setattr__, torch.set_default_dtype)))"
    ) == [
        *("meta-record", "to-empty", "meta-load", "first-forward", "state-dict-keys", "partial-fit"),
        *("reentrant-checkpoint", "stale-optimizer", "False", "False"),
    ]


def test_what_is_replaced_for_a_while_is_in_the_catalogue(guarded, tmp_path, monkeypatch):
    pytest.importorskip("diffusers")
    from loadguard.core import per_thread
    from loadguard.reproductions import pretrained_keys_4, tiny

    places, replaced = set(), per_thread.replaced_in_this_thread
    monkeypatch.setattr(per_thread, "replaced_in_this_thread", lambda new: places.update(new) or replaced(new))
    pretrained_keys_4.reproduce(tmp_path / "keys")
    pipeline = tiny.stable_diffusion()
    pipeline.save_pretrained(tmp_path)
    type(pipeline).from_pretrained(tmp_path, torch_dtype=torch.float16)
    listed = {t.path.rpartition(".")[2] for patch in PATCHES.values() for t in patch.targets if t.is_temporary}
    assert places
    assert {name for _, name in places if not hasattr(torch.nn.init, name)} <= listed


def test_a_shortcut_is_optional_and_stays_off_past_the_tested_versions(monkeypatch, tmp_path):
    transformers = pytest.importorskip("transformers")
    from loadguard.reproductions import pretrained_tensors

    for name in ("transformers", "torch"):
        monkeypatch.setitem(LIBRARIES, name, LIBRARIES[name]._replace(newest="0.1"))
    transformers.PreTrainedModel  # noqa: B018  Imports the loader.
    loadguard.install(strict=True)
    ran = set()
    sys.setprofile(lambda frame, *_: ran.add((frame.f_globals.get("__name__", ""), frame.f_code.co_name)))
    try:
        pretrained_tensors.reproduce(tmp_path)
    finally:
        sys.setprofile(None)
    assert {name for module, name in ran if ".shortcuts." in module} == set()
    assert loadguard.status()["pretrained-tensors"] == "active"


# Every order of the steps, as a tree of forks: orders that begin alike share those imports.
IMPORT_ORDERS = """
import json, os, sys, traceback, warnings
import loadguard

def walk(done, left):
    if not left:
        states = loadguard.status()
        bad = {name: state.detail for name, state in states.items() if state in ("failed", "displaced")}
        print(json.dumps([done, bad, sorted(name for name, state in states.items() if state == "active")]), flush=True)
    for step in left:
        if os.fork():
            os.wait()
            continue
        try:
            exec(step, {"loadguard": loadguard})
            walk([*done, step], [other for other in left if other != step])
        except BaseException:
            traceback.print_exc()
        os._exit(0)

first, *rest = json.loads(sys.argv[1])
exec(first)
walk([first], rest)
"""


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.skipif(not find_spec("diffusers"), reason="needs diffusers")
def test_every_order_of_imports_around_install_gives_the_same_patches(request):
    steps = ["loadguard.install(strict=True)", "from transformers import AutoTokenizer, PreTrainedModel"]
    steps += ["from diffusers import ModelMixin"]
    if request.config.getoption("hypothesis_profile") == "long":
        steps += ["import torch", "import peft"]

    def orders_from(first):
        ordered = json.dumps([first, *(step for step in steps if step != first)])
        done = subprocess.run(
            [sys.executable, "-c", IMPORT_ORDERS, ordered], capture_output=True, text=True, check=False
        )
        assert "Traceback" not in done.stderr, done.stderr
        return [json.loads(line) for line in done.stdout.splitlines() if line.startswith("[[")]

    with ThreadPoolExecutor(2) as pool:
        results = list(itertools.chain(*pool.map(orders_from, steps)))
    assert len(results) == len(list(itertools.permutations(steps)))
    assert [(order, bad) for order, bad, _ in results if bad] == []
    assert len({tuple(active) for *_, active in results}) == 1
    assert "load-threads" in results[0][2]
