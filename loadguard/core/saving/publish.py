"""Moving the files of a finished save into their folder."""

from __future__ import annotations

import contextlib
import errno
import os
import shutil
import stat
from collections.abc import Callable
from os.path import basename, dirname, join

from loadguard.core.saving import weight_files
from loadguard.core.saving.switch import Switch
from loadguard.core.saving.trees import files_in

_COMPARED_BYTES = 1 << 20  # configs are compared with the old ones, since equal files need no switch
# How a file system says that it cannot do a kind of thing. A full or failing disk says something else.
_CANNOT = {errno.ENOSYS, errno.ENOTSUP, errno.EPERM, errno.EACCES, errno.EXDEV, errno.EBUSY, errno.EINVAL, errno.EMLINK}


class Publication:
    """What has to change in `folder` for it to hold the files in `new`."""

    def __init__(self, folder: str, new: str, *, removes_older: bool) -> None:
        self.folder, self.new = folder, new
        staged = set(files_in(new))
        self.written = sorted(name for name in staged if not _lacks_shards(name, staged))
        self.added: list[str] = []
        self.replaced: list[str] = []
        self.unchanged: list[str] = []
        self.removed: list[str] = []
        self.needs_new_files = False  # while it does, the folder is not whole without `new`
        for name in self.written:
            self._compare(name).append(name)
        for subfolder in {dirname(name) for name in self.written}:
            place = join(folder, subfolder)
            if subfolder:
                os.makedirs(place, exist_ok=True)
            if removes_older:
                beside = {basename(name) for name in self.written if dirname(name) == subfolder}
                older = weight_files.superseded(place, join(new, subfolder), beside)
                self.removed += [join(subfolder, name) for name in older]

    def carry_out(self) -> None:
        changed = [*self.added, *self.replaced, *self.removed]
        if len(changed) == 1 or len(changed) == len(self.added):
            self._move_in()
        elif not self._switch(changed):
            self.needs_new_files = True
            self._insist(self._replace_one_by_one)
        for place in (join(self.folder, name) for name in self.unchanged):
            with contextlib.suppress(OSError):
                os.utime(place, follow_symlinks=False)

    def _compare(self, name: str) -> list[str]:
        """The list that the file belongs on. One that replaces another takes over its permissions."""
        place, source = join(self.folder, name), join(self.new, name)
        try:
            old = os.lstat(place)
        except FileNotFoundError:
            return self.added
        if stat.S_ISDIR(old.st_mode):
            raise IsADirectoryError(errno.EISDIR, os.strerror(errno.EISDIR), place)
        is_file, is_weights = stat.S_ISREG(old.st_mode), weight_files.parse(basename(name)) is not None
        # safetensors replaces a read-only file too. The libraries write into every other.
        if is_file and not name.endswith(weight_files.SAFETENSORS) and not os.access(place, os.W_OK):
            raise PermissionError(errno.EACCES, os.strerror(errno.EACCES), place)
        new = os.lstat(source)
        may_be_equal = is_file and not is_weights and old.st_size == new.st_size <= _COMPARED_BYTES
        if may_be_equal and _read(place) == _read(source):
            return self.unchanged
        if is_file and stat.S_ISREG(new.st_mode):
            _copy_permissions(place, old, source, new)
        return self.replaced

    def _switch(self, names: list[str]) -> bool:
        """False, with nothing changed, on a file system that has no links."""
        switch, self.needs_new_files = Switch(self.folder, self.new), True
        try:
            switch.turn(names)
        except OSError as error:
            if error.errno not in _CANNOT:
                raise
            return False
        finally:
            self._insist(lambda: switch.settle(names))
        return True

    def _insist(self, last_step: Callable[[], None]) -> None:
        """Finish a step that Ctrl-C or a passing error has stopped halfway."""
        try:
            last_step()
        except BaseException:
            last_step()
            self.needs_new_files = False
            raise
        self.needs_new_files = False

    def _replace_one_by_one(self) -> None:
        """The old model stops loading before any of it is replaced, so that a kill cannot leave a mix."""
        waiting = [name for name in self.replaced if os.path.lexists(join(self.new, name))]
        for name in sorted([*self.removed, *filter(_is_entry, waiting)], key=_is_entry, reverse=True):
            _remove(join(self.folder, name))
        self._move_in()

    def _move_in(self) -> None:
        """The files that a load starts from come last, and a pipeline's after those of its components."""
        for name in sorted([*self.added, *self.replaced], key=lambda name: (_is_entry(name), -name.count(os.sep))):
            source, place = join(self.new, name), join(self.folder, name)
            if self.needs_new_files and not os.path.lexists(source):
                continue
            try:
                os.replace(source, place)
            except OSError as error:
                if error.errno not in _CANNOT:
                    raise
                _remove(place)  # it may be mapped, or a link into a cache
                shutil.copyfile(source, place)
                with contextlib.suppress(OSError):
                    shutil.copymode(source, place)


def _lacks_shards(name: str, staged: set[str]) -> bool:
    """accelerate's save function writes on one rank only, so the others have an index and nothing else."""
    index = weight_files.parse(basename(name))
    if index is None or index.role != "index":
        return False
    beside = (weight_files.parse(basename(other)) for other in staged if dirname(other) == dirname(name))
    return not any(file and file.role == "shard" for file in beside)


def _read(file: str) -> bytes:
    with open(file, "rb", buffering=0) as opened:
        return opened.readall()


def _is_entry(name: str) -> bool:
    return weight_files.is_entry(basename(name))


def _remove(file: str) -> None:
    try:
        os.unlink(file)
    except OSError as error:
        if error.errno not in (errno.ENOENT, *_CANNOT):
            raise


def _copy_permissions(old_file: str, old: os.stat_result, new_file: str, new: os.stat_result) -> None:
    """As far as this user and this file system permit."""
    if old.st_gid != new.st_gid:
        with contextlib.suppress(OSError):
            os.chown(new_file, -1, old.st_gid)
    if old.st_mode != new.st_mode:
        with contextlib.suppress(OSError):
            os.chmod(new_file, stat.S_IMODE(old.st_mode))
    if hasattr(os, "getxattr"):
        with contextlib.suppress(OSError):
            os.setxattr(new_file, "system.posix_acl_access", os.getxattr(old_file, "system.posix_acl_access"))
    if old.st_uid != new.st_uid:
        with contextlib.suppress(OSError):
            os.chown(new_file, old.st_uid, -1)
