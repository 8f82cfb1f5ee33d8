"""Loading a model or pipeline from a folder or the hub, as its library would, without running what it brings."""

from __future__ import annotations

import contextlib
import importlib
import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from loadguard.catalogue import within
from loadguard.cli import InputError
from loadguard.cli.files import read_text

PIPELINE_INDEX = "model_index.json"
MODEL_CONFIG = "config.json"


class Request(NamedTuple):
    """What to load, and how. The fields are the command's options."""

    model: str
    model_class: str | None = None
    revision: str | None = None
    subfolder: str | None = None
    variant: str | None = None
    dtype: str | None = None
    trust_remote_code: bool = False
    allow_pickle: bool = False


def load(request: Request) -> Any:
    # Otherwise transformers may ask the hub to convert the repository, which opens a pull request there.
    os.environ.setdefault("DISABLE_SAFETENSORS_CONVERSION", "1")
    path = _description_file(request)
    try:
        description = dict(json.loads(read_text(path)))
    except (TypeError, ValueError) as error:
        raise InputError(f"{path}: this is not a JSON object: {error}") from error
    with contextlib.nullcontext() if request.allow_pickle else _pickles_refused():
        if path.name == PIPELINE_INDEX:
            return _pipeline(request, description)
        if "_diffusers_version" in description or "_class_name" in description:
            return _diffusers_model(request, description)
        return _transformers_model(request, description)


def _description_file(request: Request) -> Path:
    local = Path(request.model)
    if local.is_file():
        raise InputError(f"{local}: this is a file. Name the folder that holds {MODEL_CONFIG} or {PIPELINE_INDEX}")
    for name in (MODEL_CONFIG,) if request.subfolder else (PIPELINE_INDEX, MODEL_CONFIG):
        path = local / (request.subfolder or "") / name if local.is_dir() else _from_hub(request, name)
        if path is not None and path.is_file():
            return path
    where = Path(request.model, request.subfolder or "")
    raise InputError(f"{where}: found no {MODEL_CONFIG} or {PIPELINE_INDEX} in a folder or hub repository of this name")


def _from_hub(request: Request, name: str) -> Path | None:
    hub, errors = _library("huggingface_hub"), _library("huggingface_hub.utils")
    try:
        return Path(hub.hf_hub_download(request.model, name, subfolder=request.subfolder, revision=request.revision))
    except errors.HFValidationError as error:
        raise InputError(f"{request.model}: no such folder") from error
    except errors.EntryNotFoundError as error:
        if name == MODEL_CONFIG and isinstance(error, errors.LocalEntryNotFoundError):
            raise InputError(
                f"{request.model}: no such folder or cached model, and the hub did not supply it"
            ) from error
        return None


def _library(name: str) -> Any:
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        raise InputError(f"loading this model needs {error.name}, which is not installed") from error


def _class(library: Any, name: str) -> Any:
    found = getattr(library, name, None)
    if not hasattr(found, "from_pretrained"):
        raise InputError(f"{library.__name__} {library.__version__} has no model class {name}. Name one with --class")
    return found


def _options(request: Request, *names: str) -> dict[str, Any]:
    options = {name: getattr(request, name) for name in names if getattr(request, name) is not None}
    if request.dtype:
        options["torch_dtype"] = getattr(_library("torch"), request.dtype)
    return options


def _needs_trust(request: Request) -> InputError:
    return InputError(f"{request.model} brings its own Python code. Pass --trust-remote-code to run it")


def _transformers_model(request: Request, config: dict[str, Any]) -> Any:
    transformers = _library("transformers")
    architecture = (config.get("architectures") or ["AutoModel"])[0]
    remote = {auto: str(code) for auto, code in config.get("auto_map", {}).items() if auto.startswith("AutoModel")}
    if remote and not request.trust_remote_code and config.get("model_type") not in transformers.CONFIG_MAPPING:
        raise _needs_trust(request)
    if remote and request.trust_remote_code:
        architecture = max(remote, key=lambda auto: remote[auto].endswith(f".{architecture}"))
    model_class = _class(transformers, request.model_class or architecture)
    options = _options(request, "revision", "subfolder", "variant")
    if request.dtype and within(transformers.__version__, ">=4.56"):
        options["dtype"] = options.pop("torch_dtype")
    if not issubclass(model_class, transformers.PreTrainedModel):  # an Auto class, which would stop and ask
        options["trust_remote_code"] = request.trust_remote_code
    return model_class.from_pretrained(request.model, **options)


def _diffusers_model(request: Request, config: dict[str, Any]) -> Any:
    model_class = _class(_library("diffusers"), request.model_class or config.get("_class_name", ""))
    return model_class.from_pretrained(request.model, **_options(request, "revision", "subfolder", "variant"))


def _pipeline(request: Request, index: dict[str, Any]) -> Any:
    # diffusers asks for trust only when it downloads. From a folder it runs a component's own file unasked.
    files = [
        Path(request.model, name, f"{entry[0]}.py")
        for name, entry in index.items()
        if isinstance(entry, list) and entry
    ]
    has_code = isinstance(index.get("_class_name"), list) or any(file.is_file() for file in files)
    if has_code and not request.trust_remote_code:
        raise _needs_trust(request)
    options = _options(request, "revision", "variant")
    if request.trust_remote_code:
        options["trust_remote_code"] = True
    return _class(_library("diffusers"), request.model_class or "DiffusionPipeline").from_pretrained(
        request.model, **options
    )


@contextlib.contextmanager
def _pickles_refused() -> Iterator[None]:
    """Stop torch.load itself, since `use_safetensors` does not reach the components of every pipeline."""
    torch = _library("torch")
    torch_load = torch.load
    refused = []

    def refuse(f: Any, *args: Any, **kwargs: Any) -> None:
        refused.append(f"{getattr(f, 'name', f) if hasattr(f, 'read') else f} is a pickle, which can run code")
        raise InputError(refused[-1])

    torch.load = refuse
    try:
        yield
    finally:
        torch.load = torch_load
        if refused:  # the libraries replace our error with one about a damaged file
            raise InputError(f"{refused[0]}. Pass --allow-pickle if you trust it")
