"""Running a function in a fork of this process, within limits of time and memory."""

import contextlib
import gc
import multiprocessing
import sys
import tempfile

import psutil

_POLL_SECONDS = 0.1


class Stopped(Exception):
    pass


def _serve(pipe, folder, function, args):
    gc.disable()  # a collection would touch, and so copy, every page of the parent
    tempfile.tempdir = folder  # the parent removes it, also after a kill
    with contextlib.redirect_stdout(sys.stderr):  # stdout is for the report
        pipe.send(function(*args))


def in_fork(function, *args, cpu_seconds, resident_bytes):
    """The function's result. Time is counted on the CPU, so that a busy machine gives the same results."""
    context = multiprocessing.get_context("fork")
    reader, writer = context.Pipe(duplex=False)
    with tempfile.TemporaryDirectory() as folder, reader:
        child = context.Process(target=_serve, args=(writer, folder, function, args))
        child.start()
        writer.close()
        process, waited = psutil.Process(child.pid), 0.0
        try:
            while not reader.poll(_POLL_SECONDS):
                waited += _POLL_SECONDS
                if process.memory_info().rss > resident_bytes:
                    raise Stopped(f"over {resident_bytes >> 30} GB")
                if sum(process.cpu_times()[:2]) > cpu_seconds or waited > 10 * cpu_seconds:
                    raise Stopped(f"over {cpu_seconds} s")
            return reader.recv()
        except EOFError:
            raise Stopped("the process died") from None
        finally:
            child.kill()
            child.join()
