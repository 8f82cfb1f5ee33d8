"""What the user asked to load, and finding its files in a folder or on the hub."""

from __future__ import annotations

import importlib
import json
from pathlib import Path
from typing import Any, NamedTuple

from loadguard.cli import InputError
from loadguard.cli.files import read_text

PIPELINE_INDEX = "model_index.json"
MODEL_CONFIG = "config.json"


class Request(NamedTuple):
    """The fields are the command's options."""

    model: str
    model_class: str | None = None
    revision: str | None = None
    subfolder: str | None = None
    variant: str | None = None
    dtype: str | None = None
    trust_remote_code: bool = False
    allow_pickle: bool = False
    file: str | None = None
    config: str | None = None
    base: str | None = None

    def options(self, *names: str) -> dict[str, Any]:
        """Those of the named fields that are set, as keyword arguments."""
        return {name: getattr(self, name) for name in names if getattr(self, name) is not None}

    def torch_dtype(self, keyword: str = "torch_dtype") -> dict[str, Any]:
        return {keyword: getattr(library("torch"), self.dtype)} if self.dtype else {}

    def needs_trust(self) -> InputError:
        return InputError(f"{self.model} brings its own Python code. Pass --trust-remote-code to run it")

    def find(self, name: str) -> Path | None:
        if not Path(self.model).is_dir():
            return self._from_hub(name)
        path = Path(self.model, self.subfolder or "", name)
        return path if path.is_file() else None

    def _from_hub(self, name: str) -> Path | None:
        hub, errors = library("huggingface_hub"), library("huggingface_hub.utils")
        try:
            return Path(hub.hf_hub_download(self.model, name, subfolder=self.subfolder, revision=self.revision))
        except errors.HFValidationError as error:
            raise InputError(f"{self.model}: no such folder") from error
        except errors.EntryNotFoundError:
            return None


class Loaded(NamedTuple):
    model: Any  # a module, or a pipeline of them
    source: Request | None = None  # where its tokenizer and processor would be
    config: dict[str, Any] | None = None  # as its file states it
    tokenizer: Any = None  # where it came with the model


def read_json(path: Path, kind: type = dict) -> Any:
    try:
        document = json.loads(read_text(path))
    except ValueError as error:
        raise InputError(f"{path}: this is not JSON: {error}") from error
    if not isinstance(document, kind):
        raise InputError(f"{path}: this is not a JSON {'object' if kind is dict else 'array'}")
    return document


def library(name: str) -> Any:
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        raise InputError(f"loading this model needs {error.name}, which is not installed") from error


def model_class(package: Any, name: str) -> Any:
    found = getattr(package, name, None)
    if not hasattr(found, "from_pretrained"):
        raise InputError(f"{package.__name__} {package.__version__} has no model class {name}. Name one with --class")
    return found
