"""coremltools keeps a traced size as a one-element array and calls int() on it, which numpy 2.4 no longer allows."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any

import numpy as np


def cast(wrapped: Callable[..., Any], instance: None, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    # Not at the top: this module is imported while coremltools is still importing itself.
    from coremltools.converters.mil import Builder
    from coremltools.converters.mil.frontend.torch.ops import _get_inputs

    given = inspect.signature(wrapped).bind(*args, **kwargs).arguments
    context, node = given["context"], given["node"]
    (operand,) = _get_inputs(context, node, expected=1)
    if operand.can_be_folded_to_const() and isinstance(operand.val, np.ndarray) and operand.val.size == 1:
        return context.add(Builder.const(val=given["dtype"](operand.val.item()), name=node.name), node.name)
    return wrapped(*args, **kwargs)
