"""Let a constructor load its backbone for real while an outer loader builds it on meta."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

import torch

from loadguard.catalogue.behaviours import IS_VERSION_5
from loadguard.core import per_thread
from loadguard.core.loading import loader_call
from loadguard.core.recording.recorder import off_meta
from loadguard.gates import holds
from loadguard.patches.arguments import Kwargs
from loadguard.patches.transformers.library import model_base


def is_nested() -> bool:
    outer = loader_call.current()
    return outer is not None and outer.is_in_constructor()


@contextlib.contextmanager
def for_real(cls: type, kwargs: Kwargs) -> Iterator[Kwargs]:
    """Yields the arguments to load with."""
    base = model_base()
    if issubclass(cls, base) and holds(IS_VERSION_5) and (kwargs.get("dtype") or kwargs.get("torch_dtype")) is None:
        # The default of version 5, the backbone's own dtype, would also round the outer checkpoint's weights to it.
        kwargs = {**kwargs, "dtype": torch.get_default_dtype()}
    with per_thread.originals(), off_meta():
        yield kwargs
