"""What old code gets for a name that its module has lost: the thing in its new place, our own, or an inert class."""

from __future__ import annotations

import functools
import importlib
import importlib.util
import json
import re
import sys
from pathlib import Path
from types import FrameType
from typing import Any

from loadguard import gates
from loadguard.catalogue import within
from loadguard.patches.legacy.callers import module_of
from loadguard.report import Finding, LoadError, load_error_like

# Where a name that was only passed on by another module, or has moved, is looked for.
_HOMES = (
    "utils",
    "utils.import_utils",
    "configuration_utils",
    "pytorch_utils",
    "activations",
    "cache_utils",
    "modeling_attn_mask_utils",
    "modeling_flash_attention_utils",
    "modeling_outputs",
    "modeling_utils",
    "generation",
    "integrations.deepspeed",
    "initialization",
    "backbone_utils",
    "utils.output_capturing",
    "tokenization_utils_base",
)
_HEADS = (
    "SequenceSummary",
    "PoolerStartLogits",
    "PoolerEndLogits",
    "PoolerAnswerClass",
    "SQuADHead",
    "SquadHeadOutput",
)
_RENAMED = {
    **{name: f"transformers.models.xlm.modeling_xlm:XLM{name}" for name in _HEADS},
    **{
        f"{search}{kind}Output": f"transformers.generation.utils:Generate{beam}{kind}Output"
        for beam, searches in (("", "GreedySearch Sample ContrastiveSearch"), ("Beam", "BeamSearch BeamSample"))
        for search in searches.split()
        for kind in ("", "DecoderOnly", "EncoderDecoder")
    },
    "AutoModelForVision2Seq": "transformers:AutoModelForImageTextToText",
    "LogitsWarper": "transformers.generation:LogitsProcessor",
    "PytorchGELUTanh": "transformers.activations:GELUTanh",
    "SiLUActivation": "torch.nn:SiLU",
    "cached_property": "functools:cached_property",
    "init_empty_weights": "accelerate:init_empty_weights",
    "is_flash_attn_available": "transformers.utils:is_flash_attn_2_available",
    "is_offline_mode": "huggingface_hub:is_offline_mode",
    "isin_mps_friendly": "torch:isin",
    "_compute_default_rope_parameters": "loadguard.patches.legacy.rope:default_frequencies",
    "HybridCache": "loadguard.patches.legacy.fixed_caches:HybridCache",
    "MambaCache": "loadguard.patches.legacy.fixed_caches:MambaCache",
}
_DOCUMENTATION = re.compile(r".*(_DOCSTRING|_FOR_DOC|_ARCHIVE_LIST|_ARCHIVE_MAP)")
_OTHER_FRAMEWORK = re.compile(r"(TF|Flax)[A-Z]\w*|load_tf_weights_\w*")
_TORCH_AT_LEAST = re.compile(r"is_torch_greater_or_equal_than_(\d+)_(\d+)")

supplied: dict[str, dict[str, str]] = {}  # importing module -> name -> the last release that had it


@functools.cache
def _table() -> dict[str, dict[str, str]]:
    """module -> last release -> names. `=` marks a name that is neither a class nor a function."""
    return json.loads(Path(__file__).with_suffix(".json").read_text())


@functools.cache
def _listed(module: str) -> dict[str, str]:
    running = gates.version_of("transformers")
    rows = [(last, names) for last, names in _table().get(module, {}).items() if within(running, f">{last},!={last}.*")]
    return {name: last for last, names in rows for name in names.split()}


def is_removed_module(module: str) -> bool:
    path = Path(sys.modules["transformers"].__path__[0], *module.split(".")[1:])
    is_listed = any(_listed(name) for name in _table() if f"{name}.".startswith(f"{module}."))
    return is_listed and not (path / "__init__.py").exists() and not path.with_suffix(".py").exists()


def last_release(module: str, name: str) -> str:
    """The last release in which `module` had `name`. It is "4" where the table does not say, and "" for none."""
    if last := _listed(module).get(name) or _listed(module).get(f"={name}"):
        return last
    if _DOCUMENTATION.fullmatch(name) or _OTHER_FRAMEWORK.fullmatch(name) or _TORCH_AT_LEAST.fullmatch(name):
        return "4"
    # The table has only what model files defined. They also passed on whatever they imported.
    return "4" if ".modeling_" in module and ".models." in module and _equivalent(module, name) is not None else ""


def supply(module: str, name: str, importer: FrameType) -> Any:
    last = last_release(module, name)
    value = _equivalent(module, name)
    if value is None:
        cause = f"{module} no longer has it, and loadguard has no stand-in. transformers {last} was the last with it"
        remedy = "Install that release, or change the file."
        finding = Finding("removed", name, cause, remedy, importer.f_code.co_filename)
        if f"={name}" in _listed(module):  # a constant cannot tell when it is used
            raise load_error_like(ImportError(), [finding])
        value = _Inert(name, (), {"_finding": finding, "__module__": module})
    supplied.setdefault(module_of(importer), {})[name] = last
    return value


def _equivalent(module: str, name: str) -> Any:
    if _DOCUMENTATION.fullmatch(name):
        return [] if name.endswith("_LIST") else {} if name.endswith("_MAP") else ""
    from loadguard.patches.legacy import helpers

    if at_least := _TORCH_AT_LEAST.fullmatch(name):
        return within(gates.version_of("torch"), f">={at_least[1]}.{at_least[2]}")
    if name in helpers.__all__:
        return getattr(helpers, name)
    if name in _RENAMED:
        home, _, new_name = _RENAMED[name].partition(":")
        return getattr(importlib.import_module(home), new_name, None)
    if (".models." in module or ".onnx" in module) and name in _listed(module):
        return None  # its own definition, which a namesake elsewhere is not
    for home in _HOMES:
        if importlib.util.find_spec(f"transformers.{home}") is not None:
            value = getattr(importlib.import_module(f"transformers.{home}"), name, None)
            if value is not None:
                return value
    return None


class _Inert(type):
    """A class or function that may be imported, subclassed and tested for, but not used."""

    _finding: Finding

    def __call__(cls, *args: Any, **kwargs: Any) -> Any:
        raise LoadError([cls._finding])

    def __getattr__(cls, name: str) -> Any:
        raise AttributeError(name) if name.startswith("_") else load_error_like(AttributeError(), [cls._finding])
