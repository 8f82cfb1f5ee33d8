"""The function that a module checkpoints with when nobody chose one."""

from __future__ import annotations

import functools
import sys
from typing import Any

from torch import nn
from torch.utils.checkpoint import checkpoint

from loadguard.checkpointing.source import forward_parameters, is_whole_layer

# The keywords that transformers itself clears when it checkpoints a layer.
_CACHE_PARAMETERS = {"cache", "past_key_values", "past_key_value", "layer_past"}


def checkpoint_without_cache(function: Any, *args: Any, **kwargs: Any) -> Any:
    """Keep a key-value cache from the layer, whose second run would append to it again and attend to both copies."""
    cache_type = getattr(sys.modules.get("transformers.cache_utils"), "Cache", ())
    if isinstance(function, functools.partial):
        keywords = {name: None if isinstance(v, cache_type) else v for name, v in function.keywords.items()}
        function = functools.partial(function.func, *function.args, **keywords)
    return checkpoint(function, *(None if isinstance(arg, cache_type) else arg for arg in args), **kwargs)


# Made of torch alone, so that a pickled model opens without loadguard.
DEFAULT = functools.partial(checkpoint, use_reentrant=False)
vars(DEFAULT)["is_default"] = True


class _WithoutCache(functools.partial):
    def __reduce__(self) -> Any:
        return DEFAULT.__reduce__()  # loadguard, where it is installed, gives it back when the layer is unpickled


_WITHOUT_CACHE = _WithoutCache(checkpoint_without_cache, use_reentrant=False)


def default_for(module: nn.Module, *, cache_is_off: bool = False) -> Any:
    """A decoder turns its cache off when it sees its own flag. It does not see the flag of a layer."""
    if cache_is_off or not is_whole_layer(module) or getattr(module, "_can_checkpoint_with_cache", False):
        return DEFAULT
    return _WITHOUT_CACHE if _CACHE_PARAMETERS.intersection(forward_parameters(module)) else DEFAULT


def is_default(function: Any) -> bool:
    is_partial = isinstance(function, functools.partial)
    return is_partial and ("is_default" in vars(function) or function.func is checkpoint_without_cache)
