"""Listing and removing a folder with all that is in it."""

from __future__ import annotations

import _thread
import contextlib
import os
from collections.abc import Iterator
from os.path import join

_MAX_KEPT_OPEN = 32 if hasattr(os, "O_PATH") else 0
_MAX_KEPT_BYTES = 16 << 20  # of each: a child that is forked meanwhile keeps them for as long as it lives


def files_in(tree: str, prefix: str = "") -> Iterator[str]:
    """The files and links at any depth, by their relative paths."""
    with os.scandir(tree) as entries:
        found = list(entries)
    for entry in found:
        if entry.is_dir(follow_symlinks=False):
            yield from files_in(entry.path, join(prefix, entry.name, ""))
        else:
            yield prefix + entry.name


def remove_tree(tree: str) -> None:
    """The names are gone on return, and the blocks of small files a moment later.

    Freeing a block may wait until the disk has written the save that was just made. That happens when a file is last
    closed, so small files are open as they are removed, and another thread closes them.
    """
    kept_open: list[int] = []
    try:
        _remove(tree, kept_open)
    except OSError:  # NFS keeps a file that is open under another name
        _close(kept_open)
        _remove(tree, None)
    finally:
        try:
            if kept_open:
                _thread.start_new_thread(_close, (kept_open,))
        except RuntimeError:  # the interpreter is shutting down
            _close(kept_open)


def _remove(path: str, kept_open: list[int] | None, *, is_folder: bool = True) -> None:
    with contextlib.suppress(FileNotFoundError):
        if kept_open is not None and len(kept_open) < _MAX_KEPT_OPEN and os.lstat(path).st_size <= _MAX_KEPT_BYTES:
            kept_open.append(os.open(path, os.O_PATH | os.O_NOFOLLOW))
        if not is_folder:
            os.unlink(path)
            return
        with os.scandir(path) as entries:
            found = list(entries)
        for entry in found:
            _remove(entry.path, kept_open, is_folder=entry.is_dir(follow_symlinks=False))
        os.rmdir(path)


def _close(descriptors: list[int]) -> None:
    while descriptors:
        with contextlib.suppress(OSError):
            os.close(descriptors.pop())
