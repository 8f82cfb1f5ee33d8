"""Removed names reach the code that would die without them, and nobody who only asks."""

import importlib.util
import subprocess
import sys

import pytest

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

import loadguard  # noqa: E402

pytestmark = pytest.mark.usefixtures("guarded")
only_5 = pytest.mark.skipif(transformers.__version__.startswith("4."), reason="version 4 has these names")
GONE = "from transformers.utils import is_flash_attn_available"


@pytest.mark.parametrize(
    "source",
    [
        GONE,
        f"def later():\n    {GONE}\nlater()",
        f"try:\n    {GONE}\nfinally:\n    pass",
        f"try:\n    {GONE}\nexcept KeyError:\n    pass",
        "import transformers.utils as u\nu.is_flash_attn_available()",
        "from transformers import top_k_top_p_filtering",
        "from transformers.models.llama.modeling_llama import _expand_mask, LLAMA_INPUTS_DOCSTRING",
        "from transformers.deepspeed import is_deepspeed_zero3_enabled as f\nassert f() is False",
        "from transformers.modeling_utils import Conv1D, SequenceSummary, apply_chunking_to_forward\nConv1D(2, 2)",
        "from transformers.generation.utils import GreedySearchOutput, SampleOutput",
        "from transformers.onnx.utils import compute_effective_axis_dimension",
    ],
)
def test_an_import_that_would_fail_is_served(imported, source):
    assert imported(f"{source}\ndone = True").done


@pytest.mark.parametrize(
    "source",
    [
        f"try:\n    {GONE}\n    found = True\nexcept ImportError:\n    found = False",
        f"try:\n    {GONE}\n    found = True\nexcept:\n    found = False",
        f"import contextlib\nfound = False\nwith contextlib.suppress(ImportError):\n    {GONE}\n    found = True",
        f"def f():\n    {GONE}\ntry:\n    f()\n    found = True\nexcept ImportError:\n    found = False",
        "import transformers.utils as u\nfound = hasattr(u, 'is_flash_attn_available')",
        "import transformers.utils as u\nfound = getattr(u, 'is_flash_attn_available', False)",
        "import transformers.utils as u\nfound = 'is_flash_attn_available' in dir(u)",
        "import transformers as t\ntry:\n    t.top_k_top_p_filtering\nexcept AttributeError:\n    found = False",
    ],
)
def test_feature_detection_sees_the_library_as_it_is(imported, source):
    imported(GONE)
    assert imported(source).found is False


def test_a_module_that_is_tried_as_a_whole_still_fails(imported, tmp_path):
    (tmp_path / "for_version_4.py").write_text(GONE)
    assert not imported("try:\n    import for_version_4 as old\nexcept ImportError:\n    old = None").old


@only_5
def test_a_removed_module_is_out_of_sight_after_it_was_served(imported):
    imported("from transformers.onnx.config import OnnxConfig")
    assert not hasattr(transformers, "onnx")
    assert importlib.util.find_spec("transformers.onnx") is None
    assert not imported("try:\n    import transformers.onnx as old\nexcept ImportError:\n    old = None").old


@only_5
def test_an_inert_name_may_be_subclassed_and_says_what_is_wrong_when_used(imported):
    old = imported("from transformers.onnx import OnnxConfig\nclass Export(OnnxConfig):\n    pass")
    with pytest.raises(
        loadguard.LoadError, match=rf"{old.__name__}\.py: OnnxConfig: .* transformers 4\.57 was the last"
    ):
        old.Export()


@only_5
def test_a_constant_without_a_stand_in_is_refused_at_the_import(imported):
    with pytest.raises(loadguard.LoadError, match=r"\.py: TF2_WEIGHTS_NAME: .* 4\.57") as caught:
        imported("from transformers.utils import TF2_WEIGHTS_NAME")
    assert isinstance(caught.value, ImportError)


@pytest.mark.parametrize(
    "source",
    ["from transformers.utils import nonsense", "import transformers.nonsense", "import transformers as t\nt.utils.no"],
)
def test_a_name_that_never_existed_keeps_the_librarys_error(imported, stock, source):
    with pytest.raises((ImportError, AttributeError)) as guarded:
        imported(source)
    with stock(), pytest.raises(type(guarded.value)) as alone:
        imported(source)
    assert str(guarded.value) == str(alone.value)


def test_a_package_that_remote_code_imports_inside_a_function_is_not_demanded(tmp_path):
    if tuple(map(int, transformers.__version__.split(".")[:2])) < (4, 49):
        pytest.skip("the patch begins with 4.49")
    from transformers import PretrainedConfig, dynamic_module_utils  # noqa: F401

    file = tmp_path / "modeling.py"
    file.write_text("import absent_always\ndef quantize():\n    import absent_until_called\n")
    assert dynamic_module_utils.get_imports(file) == ["absent_always"]


def test_nothing_is_imported_or_added_until_custom_code_appears():
    program = """
import sys, loadguard
loadguard.install(strict=True)
import transformers
before = set(vars(transformers.PretrainedConfig)), set(vars(transformers.DynamicCache))
config = transformers.LlamaConfig(hidden_size=8, num_attention_heads=2, num_hidden_layers=0, vocab_size=8)
transformers.LlamaModel(config)
assert before == (set(vars(transformers.PretrainedConfig)), set(vars(transformers.DynamicCache)))
print(*(name.rpartition(".")[2] for name in sys.modules if name.startswith("loadguard.patches.legacy.")))
"""
    loaded = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True).stdout
    assert set(loaded.split()) <= {"callers", "import_hooks", "entry", "additions", "frozen_parameters"}
