import functools
import subprocess
import sys
import warnings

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
        for target in patch.targets:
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
    apply = Module._apply
    with warnings.catch_warnings(record=True) as seen:
        warnings.simplefilter("always")
        loadguard.install()
        loadguard.install()
    assert len(seen) == 1
    assert "to-empty" in str(seen[0].message)
    assert (loadguard.status()["to-empty"], loadguard.status()["meta-load"]) == ("failed", "active")
    assert Module._apply is apply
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
