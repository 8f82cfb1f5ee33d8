"""Folders and hub repositories of transformers, diffusers, peft and sentence-transformers."""

from __future__ import annotations

import importlib.util
import re
from pathlib import Path
from typing import Any

from loadguard.catalogue import within
from loadguard.cli import InputError
from loadguard.cli.models.request import MODEL_CONFIG, Loaded, Request, library, model_class, read_json

_TOKENIZER_FILES = ("tokenizer_config.json", "tokenizer.json", "vocab.txt", "vocab.json", "spiece.model")
_HEAD = re.compile(r"\.(classifier|score)(\.(?!lora_)\w+)?\.weight$")
_CLASS_FOR_TASK = {
    "CAUSAL_LM": "AutoModelForCausalLM",
    "SEQ_2_SEQ_LM": "AutoModelForSeq2SeqLM",
    "SEQ_CLS": "AutoModelForSequenceClassification",
    "TOKEN_CLS": "AutoModelForTokenClassification",
    "QUESTION_ANS": "AutoModelForQuestionAnswering",
    "FEATURE_EXTRACTION": "AutoModel",
}


def is_of_diffusers(config: dict[str, Any]) -> bool:
    return "_diffusers_version" in config or "_class_name" in config


def dtype_option(request: Request) -> dict[str, Any]:
    return request.torch_dtype("dtype" if within(library("transformers").__version__, ">=4.56") else "torch_dtype")


def model(request: Request, path: Path, **options: Any) -> Loaded:
    config = read_json(path)
    if not is_of_diffusers(config):
        return Loaded(transformers_model(request, config, **options), request, config)
    found = model_class(library("diffusers"), request.model_class or config.get("_class_name", ""))
    options |= request.options("revision", "subfolder", "variant") | request.torch_dtype()
    return Loaded(found.from_pretrained(request.model, **options))


def transformers_model(request: Request, config: dict[str, Any], **options: Any) -> Any:
    transformers = library("transformers")
    architecture = (config.get("architectures") or ["AutoModel"])[0]
    remote = {auto: str(code) for auto, code in config.get("auto_map", {}).items() if auto.startswith("AutoModel")}
    if remote and not request.trust_remote_code and config.get("model_type") not in transformers.CONFIG_MAPPING:
        raise request.needs_trust()
    if remote and request.trust_remote_code:
        architecture = max(remote, key=lambda auto: remote[auto].endswith(f".{architecture}"))
    found = model_class(transformers, request.model_class or architecture)
    options |= request.options("revision", "subfolder", "variant") | dtype_option(request)
    if not issubclass(found, transformers.PreTrainedModel):  # an Auto class, which would stop and ask
        options["trust_remote_code"] = request.trust_remote_code
    return found.from_pretrained(request.model, **options)


def tokenizer(request: Request) -> Any:
    """None where there are no files, from which transformers 5 would make an empty tokenizer."""
    if not any(map(request.find, _TOKENIZER_FILES)):
        return None
    return preprocessor("AutoTokenizer", request)


def preprocessor(auto_class: str, request: Request, **options: Any) -> Any:
    options |= request.options("revision", "subfolder", "trust_remote_code")
    return getattr(library("transformers"), auto_class).from_pretrained(request.model, **options)


def pipeline(request: Request, path: Path) -> Loaded:
    options = request.options("revision", "variant") | request.torch_dtype()
    if request.trust_remote_code:
        options["trust_remote_code"] = True
    else:
        require_no_code(request, path)
    found = model_class(library("diffusers"), request.model_class or "DiffusionPipeline")
    return Loaded(found.from_pretrained(request.model, **options))


def require_no_code(request: Request, path: Path) -> None:
    # diffusers asks for trust only when it downloads. From a folder it runs a component's own file unasked.
    index = read_json(path)
    files = [path.parent / name / f"{each[0]}.py" for name, each in index.items() if isinstance(each, list) and each]
    if isinstance(index.get("_class_name"), list) or any(file.is_file() for file in files):
        raise request.needs_trust()


def adapter(request: Request, path: Path) -> Loaded:
    peft, config = library("peft"), read_json(path)
    if not (name := request.base or config.get("base_model_name_or_path")):
        raise InputError(f"{path}: names no base model. Name one with --base")
    saved_class = (config.get("auto_mapping") or {}).get("base_model_class")
    base = request._replace(
        model=name,
        model_class=request.model_class or _CLASS_FOR_TASK.get(config.get("task_type"), saved_class),
        revision=None if request.base else config.get("revision"),
        subfolder=None,
    )
    try:
        if (base_config := base.find(MODEL_CONFIG)) is None:
            raise InputError(f"{name}: found no {MODEL_CONFIG}")
    except InputError as error:
        raise InputError(f"the base model {error}. Name another with --base") from error
    loaded = model(base, base_config, **_head_options(request))
    if (own := tokenizer(request)) is not None and len(own) > loaded.model.get_input_embeddings().weight.shape[0]:
        loaded.model.resize_token_embeddings(len(own))  # as peft's Auto classes do, for tokens added in training
    adapted = peft.PeftModel.from_pretrained(loaded.model, request.model, **request.options("revision", "subfolder"))
    return loaded._replace(model=adapted, tokenizer=own)


def _head_options(adapter: Request) -> dict[str, Any]:
    """An adapter that brings a classifier says nowhere else how many labels that has."""
    if (path := adapter.find("adapter_model.safetensors")) is None:
        return {}
    with library("safetensors").safe_open(path, "pt") as file:
        labels = [file.get_slice(key).get_shape()[0] for key in filter(_HEAD.search, file.keys())]
    return {"num_labels": min(labels), "ignore_mismatched_sizes": True} if labels else {}


def sentence_transformer(request: Request, path: Path) -> Loaded:
    if importlib.util.find_spec("sentence_transformers") is None:
        raise InputError(
            f"{request.model} needs sentence-transformers, which is not installed. "
            "To verify its transformer alone, pass --class AutoModel"
        )
    if request.subfolder and not Path(request.model).is_dir():
        raise InputError("sentence-transformers cannot load a subfolder from the hub. Download it, and name the folder")
    modules = read_json(path, list)
    # Some releases import whatever this file names.
    if not request.trust_remote_code and not all(each["type"].startswith("sentence_transformers.") for each in modules):
        raise request.needs_trust()
    package, found = library("sentence_transformers"), request.find("config_sentence_transformers.json")
    saved_class = read_json(found).get("model_type") if found else None
    found_class = getattr(
        package, saved_class if saved_class in ("SparseEncoder", "CrossEncoder") else "SentenceTransformer"
    )
    options = request.options("revision", "trust_remote_code")
    if model_options := request.options("variant") | dtype_option(request):
        options["model_kwargs"] = model_options
    encoder = found_class(str(path.parent) if Path(request.model).is_dir() else request.model, device="cpu", **options)
    return Loaded(encoder, tokenizer=getattr(encoder, "tokenizer", None))
