"""What decides a model's behaviour and is in no tensor: tokenizer, generation, scheduler, quantiser, configuration."""

from __future__ import annotations

import enum
import hashlib
import json
import math
import re
from collections.abc import Iterator, Mapping
from typing import Any

from loadguard.cli.behaviour.trials import generates, is_a, is_sentence_encoder, unwrapped
from loadguard.cli.fingerprint import CONFIG_FILE, Settings
from loadguard.cli.models import Loaded, pretrained
from loadguard.cli.models.request import read_json
from loadguard.cli.output import summary_of
from loadguard.core.loading.audit import components
from loadguard.report import Finding

TEXTS = (
    "The quick brown fox doesn't jump over 12,345.67 lazy dogs!",
    " two  spaces,\ta tab\n\nand def f(x): return x**2 ",
    "Zo\u00eb na\u00efve cafe\u0301 \u4f60\u597d \u043c\u0438\u0440 \U0001f642",
)

_LONGEST = 400  # characters of a value, past which its digest stands for it
_BOOKKEEPING = re.compile(
    r"^_|_version$|name_or_path$|^(torch_)?dtype$|^(auto_map|auto_mapping|architectures|revision|inference_mode)$"
    r"|^output_(attentions|hidden_states|scores|logits)$|^return_|^use_cache$|^(processor_class|tokenizer_class)$"
)
_SPEED_ONLY = re.compile(r"cache|compile|assistant|lookbehind|low_memory|prefill|batching")


def take(loaded: Loaded) -> tuple[Settings, list[Finding]]:
    groups: dict[str, Any] = {}
    notes = []
    try:
        if (tokenizer := _tokenizer_of(loaded)) is not None:
            groups["tokenizer"] = _tokenized(tokenizer)
    except Exception as error:  # noqa: BLE001  The tokenizers library raises Exception itself.
        notes.append(Finding("not run", "tokenizer", f"is not checked, since it fails with {summary_of(error)}"))
    if loaded.source and (path := loaded.source.find("preprocessor_config.json")):
        groups["preprocessor"] = read_json(path)
    if loaded.config:
        groups[CONFIG_FILE] = {"digest": _digest(_plain(loaded.config))}
    for component, model in components(loaded.model).items():
        groups |= {f"{component}/{name}".lstrip("/"): group for name, group in _of_model(model)}
    if is_a(loaded.model, "DiffusionPipeline"):
        groups |= dict(_of_pipeline(loaded.model))
    return {name: _shortened(_plain(group)) for name, group in groups.items()}, notes


def _tokenizer_of(loaded: Loaded) -> Any:
    if loaded.tokenizer is not None or loaded.source is None:
        return loaded.tokenizer if callable(loaded.tokenizer) else None
    if (file := loaded.source.file) and file.lower().endswith(".gguf"):
        return pretrained.preprocessor("AutoTokenizer", loaded.source, gguf_file=file)
    return pretrained.tokenizer(loaded.source)


def _tokenized(tokenizer: Any) -> dict[str, Any]:
    found = {
        f"ids of text {number}": tokenizer(text, verbose=False)["input_ids"] for number, text in enumerate(TEXTS, 1)
    }
    found |= {f"{role}_token_id": getattr(tokenizer, f"{role}_token_id", None) for role in ("bos", "eos", "pad", "unk")}
    found |= {name: getattr(tokenizer, name, None) for name in ("padding_side", "truncation_side", "chat_template")}
    return found | {"vocabulary": _digest(tokenizer.get_vocab())}


def _of_model(model: Any) -> Iterator[tuple[str, Any]]:
    if is_sentence_encoder(model):
        names = ("prompts", "default_prompt_name", "max_seq_length", "truncate_dim", "similarity_fn_name")
        found = {name: getattr(model, name, None) for name in names}
        found["prompts"] = sorted((name, text) for name, text in (found["prompts"] or {}).items() if text)
        yield "encoder", found | {"modules": [type(module).__name__ for module in model]}
        model = next((each for each in model.modules() if is_a(each, "PreTrainedModel")), model)
    for name, adapter in getattr(model, "peft_config", {}).items():
        # peft may shorten the list of targets, and the tensors show them anyway.
        yield f"adapter {name}", {k: v for k, v in adapter.to_dict().items() if k != "target_modules"}
    model = unwrapped(model)
    if is_a(model, "PreTrainedModel") or is_a(model, "ModelMixin"):
        config = dict(model.config if isinstance(model.config, Mapping) else model.config.to_dict())
        if quantiser := config.pop("quantization_config", None):
            yield "quantiser", quantiser
        yield "config", config if is_a(model, "ModelMixin") else _without_generation(config)
        if generates(model):
            yield "generation", _generation(model.generation_config)


def _without_generation(config: dict[str, Any]) -> dict[str, Any]:
    """transformers 4 lists the defaults of generation in every configuration."""
    from transformers import GenerationConfig

    dropped = {key for key in vars(GenerationConfig()) if not key.endswith("token_id")}
    kept = ((key, value) for key, value in config.items() if key not in dropped)
    return {
        key: _without_generation(value) if key.endswith("config") and isinstance(value, dict) else value
        for key, value in kept
    }


def _generation(config: Any) -> dict[str, Any]:
    """transformers 5 leaves a setting None until it generates."""
    defaults: dict[str, Any] = getattr(config, "_get_default_generation_params", dict)()
    values = {key: defaults.get(key) if value is None else value for key, value in config.to_dict().items()}
    return {key: value for key, value in values.items() if not _SPEED_ONLY.search(key)}


def _of_pipeline(pipeline: Any) -> Iterator[tuple[str, Any]]:
    yield "pipeline", {key: value for key, value in pipeline.config.items() if not isinstance(value, list | tuple)}
    for name, part in pipeline.components.items():
        if hasattr(part, "get_vocab"):
            yield name, _tokenized(part) | {"model_max_length": part.model_max_length}
        elif hasattr(part, "set_timesteps"):
            yield name, {"class": type(part).__name__, **part.config}


def _plain(value: Any) -> Any:
    """As JSON would give it back, without what only records where it came from."""
    if hasattr(value, "to_dict"):
        value = value.to_dict()
    if isinstance(value, Mapping):
        return {str(key): _plain(item) for key, item in value.items() if not _BOOKKEEPING.search(str(key))}
    if isinstance(value, list | tuple | set):
        return [_plain(item) for item in (sorted(value, key=str) if isinstance(value, set) else value)]
    if isinstance(value, enum.Enum) or hasattr(value, "tolist"):
        return _plain(value.value if isinstance(value, enum.Enum) else value.tolist())
    if isinstance(value, float):
        return int(value) if value.is_integer() else value if math.isfinite(value) else str(value)
    return value if isinstance(value, str | int | None) else re.sub(r" at 0x\w+", "", str(value))


def _shortened(group: dict[str, Any]) -> dict[str, Any]:
    def short(value: Any) -> Any:
        if len(json.dumps(value)) <= _LONGEST:
            return value
        is_config = isinstance(value, dict) and ("model_type" in value or len(value) < 10)
        return _shortened(value) if is_config else f"digest {_digest(value)}"

    return {key: short(value) for key, value in group.items()}


def _digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:16]
