"""The shapes and dtypes of a checkpoint's tensors. A healthy load asks for none, so files are looked at on demand."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple

from torch import Tensor

from loadguard.core.tensors import unobserved

_CODES = {"F8": "float8", "I8": "integer", "U8": "integer"}  # by the start of a safetensors dtype
_TORCH_CODES = {"torch.float8": "float8", "torch.int8": "integer", "torch.uint8": "integer"}


class Entry(NamedTuple):
    shape: tuple[int, ...]
    code: str  # "float8" or "integer" for the one-byte dtypes that quantised weights have


def entry_of(value: Any) -> Entry | None:
    if not isinstance(value, Tensor) or value.is_nested or type(value).__name__.startswith("Uninitialized"):
        return None
    return Entry(tuple(value.shape), _TORCH_CODES.get(str(value.dtype).partition("_")[0], ""))


class SavedTensors:
    def __init__(self) -> None:
        self.files: dict[str, Collection[str] | None] = {}  # with their keys as they were read, once they are
        self.given: Mapping[str, Any] = {}  # the state dict that the caller has passed in place of files
        self._entries: dict[str, Entry | None] = {}
        self._readers: dict[str, Callable[[], Mapping[str, Any]]] = {}
        self._file_of: dict[str, str] = {}
        self._opened: set[str] = set()

    def note_read(self, file: str, state: Mapping[str, Any], read_again: Callable[[], Mapping[str, Any]]) -> None:
        is_pickle = not file.endswith(".safetensors")
        if is_pickle:
            self._readers[file] = read_again
        if self.files.get(file) is None:
            self.files[file] = list(state)
            self.note(state if is_pickle else {})

    def note(self, state: Mapping[str, Any]) -> None:
        with unobserved():
            self._entries.update((key, entry_of(value)) for key, value in state.items())

    def entry(self, key: str) -> Entry | None:
        if key in self.given:
            return entry_of(self.given[key])
        if key not in self._entries:
            self._read_headers()
        return self._entries.get(key)

    def values(self, keys: Collection[str]) -> dict[str, Tensor]:
        self._read_headers()
        found = {key: self.given[key] for key in keys if key in self.given}
        for file, read_again in self._readers.items():
            if wanted := list(set(keys).intersection(self.files[file] or ())):
                state = read_again()
                found.update((key, state[key]) for key in wanted if not state[key].is_meta)
        by_file: dict[str, list[str]] = {}
        for key in (key for key in keys if key in self._file_of and key not in found):
            by_file.setdefault(self._file_of[key], []).append(key)
        for file, wanted in by_file.items():
            with _open(file) as opened:
                found.update((key, opened.get_tensor(key)) for key in wanted)
        return found

    def _read_headers(self) -> None:
        for file in list(self.files) if len(self._opened) < len(self.files) else ():
            if file not in self._opened and file.endswith(".safetensors"):
                with contextlib.suppress(FileNotFoundError), _open(file) as opened:
                    for key in opened.keys():  # noqa: SIM118  It is no dict.
                        part = opened.get_slice(key)
                        self._entries[key] = Entry(tuple(part.get_shape()), _CODES.get(part.get_dtype()[:2], ""))
                        self._file_of[key] = file
            self._opened.add(file)


def _open(file: str) -> Any:
    from safetensors import safe_open

    return safe_open(file, framework="pt")
