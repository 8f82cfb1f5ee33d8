"""The file of a group of tensors that diffusers offloads to disk.

Between calls the tensors are mapped from that file, where diffusers leaves uninitialised memory. That costs no memory
until one is read, and whoever reads one gets its value: a tied layer, `state_dict`, a second offload. A write lands in
private memory, and is noticed before the next call.
"""

from __future__ import annotations

import contextlib
import ctypes
import functools
import os
import weakref
from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor, nn

from loadguard.core.model.slots import all_modules
from loadguard.core.saving.sharing import unshare
from loadguard.core.tensors import plain_torch, same_values

_SAMPLE_BYTES = 64


class _History:
    """Of one tensor, shared by the groups that hold it."""

    def __init__(self) -> None:
        self.writes = 0
        self.last_seen: tuple[int, int, bytes | None] | None = None

    def look(self, tensor: Tensor, sample: bytes | None = None) -> None:
        self.last_seen = tensor.data_ptr(), _version(tensor), sample

    def count_write(self, tensor: Tensor, is_cast_by_hooks: Callable[[], bool] = bool) -> None:
        """`weight.data += delta`, which is how a LoRA is fused, shows in the values alone."""
        if self.last_seen is None:
            return
        address, version, sample = self.last_seen
        if tensor.data_ptr() == address:
            is_written = sample is not None and sample != _sample(tensor)
        else:
            is_written = not is_cast_by_hooks()
        if is_written or version != _version(tensor):
            self.writes += 1
            self.look(tensor, _sample(tensor))


_histories: weakref.WeakValueDictionary[int, _History] = weakref.WeakValueDictionary()  # by the id of the tensor


class OffloadFile:
    """Holds the values that `tensors` have now. A file is never changed: another model or process may be using it."""

    def __init__(self, tensors: Mapping[str, Tensor], usual_path: str) -> None:
        self._tensors = [
            (key, tensor, _histories.setdefault(id(tensor), _History())) for key, tensor in tensors.items()
        ]
        self.usual_path = self.path = usual_path
        with plain_torch():
            for _, tensor, history in self._tensors:
                history.count_write(tensor)
            values = {key: tensor.data.cpu().contiguous() for key, tensor in tensors.items()}
            if not _holds(usual_path, values):
                self._write(values)
            self._mapped = _map(self.path)
            self._samples = {key: _sample(value) for key, value in values.items()}
        self._writes = [history.writes for _, _, history in self._tensors]

    def _write(self, values: dict[str, Tensor]) -> None:
        from safetensors.torch import save_file

        os.makedirs(os.path.dirname(self.usual_path) or os.curdir, exist_ok=True)
        self.path = os.path.abspath(f"{self.usual_path.removesuffix('.safetensors')}-{os.urandom(6).hex()}.safetensors")
        remove = weakref.finalize(self, _remove, self.path, os.getpid())
        unshare(values)
        save_file(values, self.path)
        with contextlib.suppress(OSError):  # the name is taken, by other values
            os.link(self.path, self.usual_path)
            self.path = self.usual_path
            remove()

    def is_current(self, is_cast_by_hooks: Callable[[], bool]) -> bool:
        for _, tensor, history in self._tensors:
            history.count_write(tensor, is_cast_by_hooks)
        return self._writes == [history.writes for _, _, history in self._tensors]

    def note_onloaded(self) -> None:
        for _, tensor, history in self._tensors:
            history.look(tensor)

    def map_tensors(self) -> None:
        for key, tensor, history in self._tensors:
            tensor.data = self._mapped[key]
            history.look(tensor, self._samples[key])


def readers(model: nn.Module) -> dict[int, Callable[[], Tensor]]:
    """For the tensors that diffusers alone has sent to disk, by id: their memory is uninitialised."""
    found: dict[int, Callable[[], Tensor]] = {}
    for module in all_modules(model):
        for hook in getattr(vars(module).get("_diffusers_hook"), "hooks", {}).values():
            group: Any = getattr(hook, "group", None)
            if getattr(group, "_is_offloaded_to_disk", False):
                for key, tensor in group.key_to_tensor.items():
                    if id(tensor) not in _histories:
                        found.setdefault(id(tensor), functools.partial(_read, group.safetensors_file_path, key))
    return found


def _read(path: str, key: str) -> Tensor:
    return _map(path)[key]


def _map(path: str) -> dict[str, Tensor]:
    from safetensors.torch import load_file

    tensors: dict[str, Tensor] = load_file(path)
    return tensors


def _holds(path: str, values: dict[str, Tensor]) -> bool:
    from safetensors import SafetensorError

    try:
        stored = _map(path)
    except (OSError, SafetensorError):
        return False
    return stored.keys() == values.keys() and all(same_values(stored[key], value) for key, value in values.items())


def _version(tensor: Tensor) -> int:
    return 0 if tensor.is_inference() else int(tensor._version)


def _sample(tensor: Tensor) -> bytes | None:
    if not (tensor.is_cpu and tensor.is_contiguous()):
        return None
    start, size = tensor.data_ptr(), min(tensor.nbytes, _SAMPLE_BYTES)
    return (
        ctypes.string_at(start, size) + ctypes.string_at(start + tensor.nbytes - size, size) if size and start else b""
    )


def _remove(path: str, process: int) -> None:
    if os.getpid() == process:
        with contextlib.suppress(OSError):
            os.unlink(path)
