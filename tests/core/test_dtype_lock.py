"""The lock on the default dtype."""

import contextlib
import itertools
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

torch = pytest.importorskip("torch")

from loadguard.core import dtype_lock  # noqa: E402
from loadguard.core.loading import loader_call  # noqa: E402


def load_in_half():
    loader_call.current().dtype_lock.acquire()
    torch.set_default_dtype(torch.float16)


def test_an_interrupt_at_any_line_leaves_it_free_and_the_dtype_as_it_was():
    for target in itertools.count():
        lines = itertools.count()

        def trace(frame, event, _, lines=lines, target=target):
            is_ours = frame.f_globals["__name__"] in (dtype_lock.__name__, loader_call.__name__)
            # Python delivers no signal between a `with` block and its exit, but a trace function could.
            if is_ours and event == "line" and not is_leaving_with(frame) and next(lines) == target:
                raise KeyboardInterrupt
            return trace

        call = loader_call.LoaderCall("folder", repairs_tensors=True)
        with contextlib.suppress(KeyboardInterrupt):
            sys.settrace(trace)
            try:
                call.run(load_in_half)
            finally:
                sys.settrace(None)
            break
        assert (dtype_lock._holders, torch.get_default_dtype(), loader_call.current()) == ([], torch.float32, None)
    assert target > 20


def is_leaving_with(frame):
    import linecache

    return linecache.getline(frame.f_code.co_filename, frame.f_lineno).lstrip().startswith("with ")


def test_a_holder_that_is_at_work_is_never_overtaken(monkeypatch):
    monkeypatch.setattr(dtype_lock, "_PATIENCE_SECONDS", 0.01)
    order, holds = [], threading.Event()

    def work():
        holds.set()
        sum(range(20_000_000))
        order.append("holder")

    with ThreadPoolExecutor(1) as pool:
        pool.submit(dtype_lock.DefaultDtypeLock().around, work)
        holds.wait()
        dtype_lock.DefaultDtypeLock().around(order.append, "waiter")
    assert order == ["holder", "waiter"]


def test_a_holder_may_wait_for_a_thread_that_was_there_before(monkeypatch):
    monkeypatch.setattr(dtype_lock, "_PATIENCE_SECONDS", 0.01)
    with ThreadPoolExecutor(1) as pool:
        pool.submit(int).result()

        def hand_over():
            return pool.submit(dtype_lock.DefaultDtypeLock().around, int, "7").result(30)

        assert dtype_lock.DefaultDtypeLock().around(hand_over) == 7
