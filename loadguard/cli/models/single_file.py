"""A model that is one file: GGUF, or weights whose configuration lies elsewhere."""

from __future__ import annotations

import tempfile
from pathlib import Path
from typing import Any

from loadguard.cli import InputError
from loadguard.cli.models import pretrained
from loadguard.cli.models.request import MODEL_CONFIG, PIPELINE_INDEX, Loaded, Request, library, model_class, read_json

_PICKLES = (".bin", ".ckpt", ".pt", ".pth")


def load(request: Request, path: Path) -> Loaded:
    suffix = path.suffix.lower()
    if suffix not in (".gguf", ".safetensors", *_PICKLES):
        raise InputError(
            f"{path}: this is a file, but not of weights. Name its folder, or a .safetensors or .gguf file"
        )
    if suffix in _PICKLES and not request.allow_pickle:
        raise InputError(f"{path} is a pickle, which can run code. Pass --allow-pickle if you trust it")
    alone = request._replace(revision=None, subfolder=None, variant=None)
    is_in_repository = request.file and not request.config
    home = request if is_in_repository else alone._replace(model=request.config or str(path.parent))
    description = home.find(PIPELINE_INDEX) or home.find(MODEL_CONFIG)
    if request.config and description is None:
        raise InputError(f"{request.config}: found no {MODEL_CONFIG} or {PIPELINE_INDEX}")
    config = read_json(description) if description else {}
    if pretrained.is_of_diffusers(config) or (not config and _is_diffusers_class(request.model_class)):
        if description and not request.trust_remote_code:
            pretrained.require_no_code(home, description)
        return _of_diffusers(
            request, path, config, {"config": home.model, **home.options("subfolder")} if config else {}
        )
    if suffix == ".gguf":
        return _gguf(alone._replace(model=str(path.parent)), path)
    if description is None:
        raise InputError(
            f"{path}: has no {MODEL_CONFIG} beside it. Name the folder of its configuration with --config, "
            "or its diffusers class with --class"
        )
    with tempfile.TemporaryDirectory() as folder:  # transformers reads weights only under its own names
        for file in (description, *description.parent.glob("*.py"), home.find("generation_config.json")):
            if file:
                Path(folder, file.name).symlink_to(file.resolve())
        Path(folder, "pytorch_model.bin" if suffix in _PICKLES else "model.safetensors").symlink_to(path.resolve())
        return Loaded(pretrained.transformers_model(alone._replace(model=folder), config), home, config)


def _is_diffusers_class(name: str | None) -> bool:
    return name is not None and not hasattr(library("transformers"), name)


def _of_diffusers(request: Request, path: Path, config: dict[str, Any], options: dict[str, Any]) -> Loaded:
    diffusers = library("diffusers")
    found = model_class(diffusers, request.model_class or config.get("_class_name", ""))
    if not hasattr(found, "from_single_file"):
        raise InputError(f"diffusers {diffusers.__version__} cannot load {found.__name__} from a single file")
    if path.suffix.lower() == ".gguf":
        options["quantization_config"] = diffusers.GGUFQuantizationConfig(**request.torch_dtype("compute_dtype"))
    return Loaded(found.from_single_file(str(path), **options, **request.torch_dtype()))


def _gguf(request: Request, path: Path) -> Loaded:
    library("gguf")
    transformers, where = library("transformers"), {"gguf_file": path.name}
    if request.model_class is None:
        config = transformers.AutoConfig.from_pretrained(request.model, trust_remote_code=False, **where)
        request = request._replace(model_class=f"AutoModelFor{'Seq2Seq' if config.is_encoder_decoder else 'Causal'}LM")
    model = pretrained.transformers_model(request, {}, **where)
    return Loaded(model, request._replace(file=path.name))
