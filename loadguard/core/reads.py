"""Answering a call that needs the values of meta tensors, such as `.item()`, by computing them."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from loadguard.core.calls import map_leaves, name_of, tensors_in, written
from loadguard.core.log import Ref, entry_of, log_known, ref_of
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
        computed = replay(refs)
        values = {id(tensor): ref.view(data) for (tensor, ref), data in zip(known, computed, strict=True)}
        is_read = not written(func, args, kwargs)
        args, kwargs = map_leaves(lambda x: CPU if names_meta(x) else values.get(id(x), x), (args, kwargs))
        result = func(*args, **kwargs)
        for (tensor, ref), data in zip(known, computed, strict=True) if is_read else ():
            storage, shares = storage_of(tensor), _points_into(result, data)
            if (entry := entry_of(storage)) and (shares or ref.nbytes <= SMALL_BYTES):
                log_known(storage, data, ref.token, entry[2])  # the next read starts from here
            if shares:
                storage._loadguard_shared = data
        return result


def _points_into(result: Any, data: Any) -> bool:
    if hasattr(result, "__array_interface__") and not isinstance(result, Tensor):
        return bool(0 <= result.__array_interface__["data"][0] - data.data_ptr() < data.nbytes())
    return any(storage_of(tensor) is data for tensor in tensors_in(result))


def is_shared(storage: Any) -> bool:
    """Whether `.numpy()` or `.cpu()` has handed out memory that an eager build would share with this meta storage."""
    return hasattr(storage, "_loadguard_shared")


def settle(tensor: Tensor) -> None:
    """Compute a meta tensor now, since the shared memory that it was copied from may change unseen."""
    storage, ref = storage_of(tensor), ref_of(tensor)
    if ref is not None and (entry := entry_of(storage)):
        log_known(storage, replay([ref])[0], ref.token, entry[2])


def real_if_shared(leaf: Any) -> Any:
    """Calls on a shared storage run on that memory at once, so that each side sees the other's writes."""
    if not (isinstance(leaf, Tensor) and is_shared(storage := storage_of(leaf))):
        return leaf
    with unobserved():
        return Ref(leaf, storage.nbytes(), 0, None).view(storage._loadguard_shared)
