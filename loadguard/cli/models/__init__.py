"""Loading what the user names, as its library would, without running what it brings."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from loadguard.cli import InputError
from loadguard.cli.models import function, pretrained, single_file
from loadguard.cli.models.request import MODEL_CONFIG, PIPELINE_INDEX, Loaded, Request, library

__all__ = ["Loaded", "Request", "load"]

_ADAPTER_CONFIG = "adapter_config.json"
_SENTENCE_MODULES = "modules.json"
_LOADERS = {  # by the file that marks the kind. The first that is there decides.
    PIPELINE_INDEX: pretrained.pipeline,
    _SENTENCE_MODULES: pretrained.sentence_transformer,
    _ADAPTER_CONFIG: pretrained.adapter,
    MODEL_CONFIG: pretrained.model,
}


def load(request: Request, *, as_format_1: bool = False) -> Loaded:
    """Format 1 knew a folder by its config.json or model_index.json alone."""
    # Otherwise transformers may ask the hub to convert the repository, which opens a pull request there.
    os.environ.setdefault("DISABLE_SAFETENSORS_CONVERSION", "1")
    if function.is_function(request.model):
        return _from_function(request)
    with contextlib.nullcontext() if request.allow_pickle else _pickles_refused():
        if Path(request.model).is_file():
            return single_file.load(request, Path(request.model))
        if request.file:
            if (path := request.find(request.file)) is None:
                raise InputError(f"{request.model}: has no file {request.file}")
            return single_file.load(request, path)
        passed_over = {
            PIPELINE_INDEX: request.subfolder,
            _SENTENCE_MODULES: as_format_1 or request.model_class,
            _ADAPTER_CONFIG: as_format_1,
        }
        for name, loader in _LOADERS.items():
            if not passed_over.get(name) and (path := request.find(name)):
                return loader(request, path)
    where = Path(request.model, request.subfolder or "")
    if Path(request.model).is_dir():
        raise InputError(f"{where}: found no {MODEL_CONFIG} or {PIPELINE_INDEX}, and no {_ADAPTER_CONFIG}")
    raise InputError(
        f"{where}: no such folder or cached model, and the hub did not supply one. A single file needs --file"
    )


def _from_function(request: Request) -> Loaded:
    from loadguard.core.loading.audit import components

    if any(request._replace(trust_remote_code=False, allow_pickle=False)[1:]):
        raise InputError(f"{request.model} decides how the model is loaded, so the loading options do not apply")
    result = function.call(request.model)
    model, *others = result if isinstance(result, tuple | list) and result else [result]
    try:
        components(model)
    except TypeError as error:
        raise InputError(f"{request.model}: {error}") from error
    candidates = (*others, getattr(model, "tokenizer", None))
    return Loaded(model, tokenizer=next((each for each in candidates if hasattr(each, "get_vocab")), None))


@contextlib.contextmanager
def _pickles_refused() -> Iterator[None]:
    """Stop torch.load itself, since `use_safetensors` does not reach the components of every pipeline."""
    torch = library("torch")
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
