"""Answering a call that needs the values of meta tensors, such as `.item()`, by computing them."""

from __future__ import annotations

from typing import Any

from loadguard.core.calls import map_leaves, name_of, tensors_in, written
from loadguard.core.log import entry_of, log_known, ref_of
from loadguard.core.replay import draws_much, replay
from loadguard.core.tensors import CPU, SMALL_BYTES, names_meta, storage_of, unobserved
from loadguard.report import Finding, LoadError, load_error_like


def answer(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any], error: Exception | None = None) -> Any:
    """Run the call on the values of its recorded meta operands. `error` is what the meta kernel raised."""
    known = [(tensor, ref) for tensor in tensors_in((args, kwargs)) if tensor.is_meta and (ref := ref_of(tensor))]
    refs = [ref for _, ref in known]
    if draws_much(refs):
        shapes = ", ".join(str(tuple(ref.shape)) for ref in refs)
        cause = "needs the values of a large randomly initialised tensor, which is on the meta device"
        remedy = "Load the weights first, or build the model on a real device."
        findings = [Finding("meta", f"{name_of(func)}() of a tensor of shape {shapes}", cause, remedy)]
        raise (load_error_like(error, findings) if error else LoadError(findings)) from error
    with unobserved():
        values = {}
        for (tensor, ref), data in zip(known, replay(refs), strict=True):
            values[id(tensor)] = ref.view(data)
            storage = storage_of(tensor)
            entry = entry_of(storage)
            if entry and ref.nbytes <= SMALL_BYTES and not written(func, args, kwargs):
                # The next read starts from here, and a write through a numpy array reaches the log.
                log_known(storage, data, ref.token, entry[2])
        args, kwargs = map_leaves(lambda x: CPU if names_meta(x) else values.get(id(x), x), (args, kwargs))
        return func(*args, **kwargs)
