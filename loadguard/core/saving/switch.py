"""Replacing many files of a folder in one step, while the folder itself and its other files stay where they are.

Each name first becomes a symbolic link through `current`, which points at hard links to the old files. One rename
turns `current` to the new files. Then each link gives way to the file that it leads to. So every reader, with or
without loadguard, finds all of the old files or all of the new ones, wherever this is stopped.
"""

from __future__ import annotations

import contextlib
import errno
import os
from collections.abc import Collection
from os.path import basename, dirname, join, realpath, relpath

from loadguard.core.saving.trees import files_in, remove_tree


class Switch:
    """`new` is a folder directly in `folder`, and neither path has a link in it."""

    def __init__(self, folder: str, new: str) -> None:
        self.folder, self.new, self.old = folder, new, f"{new}.old"
        # A link of under 60 bytes takes no block of the disk, and is many times faster to remove.
        self.current = join(folder, f".lg-{new[-4:]}")

    def turn(self, names: Collection[str]) -> None:
        """Make each name lead to the file that `new` has for it, or to none. `settle` follows, also after an error."""
        os.mkdir(self.old)
        os.symlink(basename(self.old), self.current)
        routes = {"": basename(self.current)}
        for subfolder in {dirname(name) for name in names} - {""}:
            os.makedirs(join(self.old, subfolder), exist_ok=True)
            routes[subfolder] = relpath(self.current, realpath(join(self.folder, subfolder)))
        for name in names:
            place, kept = join(self.folder, name), join(self.old, name)
            if os.path.islink(place):
                os.symlink(_link_text(place, seen_from=kept), kept)
            else:
                with contextlib.suppress(FileNotFoundError):
                    os.link(place, kept)
        for name in names:
            self._put_link(join(routes[dirname(name)], name), join(self.folder, name))
        self._put_link(basename(self.new), self.current)

    def settle(self, names: Collection[str] | None = None) -> None:
        """Leave ordinary files: the new ones if the switch has turned, else the old. It can be run again."""
        side = join(self.folder, _text_of(self.current))
        if side in (self.old, self.new):
            trees = filter(os.path.isdir, (self.old, self.new))
            names = {name for tree in trees for name in files_in(tree)} if names is None else names
            self._replace_links(names, side)
            os.unlink(self.current)
        with contextlib.suppress(OSError):  # nothing depends on it now, and the next save tries again
            remove_tree(self.old)

    def _replace_links(self, names: Collection[str], side: str) -> None:
        leading_here = [n for n in names if _text_of(join(self.folder, n)).endswith(join(basename(self.current), n))]
        for name in leading_here:
            if not os.path.lexists(join(side, name)):
                os.unlink(join(self.folder, name))
        for name in leading_here:
            place, source = join(self.folder, name), join(side, name)
            if side == self.old and os.path.islink(source):
                self._put_link(_link_text(source, seen_from=place), place)
            elif os.path.lexists(source):
                os.replace(source, place)

    def _put_link(self, text: str, place: str) -> None:
        link = join(self.old, ".link")
        try:
            os.symlink(text, link)
        except FileExistsError:  # left by an attempt that was stopped
            os.unlink(link)
            os.symlink(text, link)
        os.replace(link, place)


def _text_of(link: str) -> str:
    """Empty for what is no link."""
    try:
        return os.readlink(link)
    except OSError as error:
        if error.errno in (errno.ENOENT, errno.EINVAL, errno.ENOTDIR):
            return ""
        raise


def _link_text(link: str, seen_from: str) -> str:
    text = os.readlink(link)
    if os.path.isabs(text):
        return text
    return relpath(join(realpath(join(dirname(link), dirname(text))), basename(text)), realpath(dirname(seen_from)))
