"""Reading and writing the files that users name."""

from __future__ import annotations

import json
import os
import stat
from pathlib import Path

from loadguard.cli import InputError

MAX_MEGABYTES = 32


def read_text(path: Path, errors: str = "strict") -> str:
    """The text of a file, in UTF-8 or in the UTF-16 that PowerShell's `>` writes."""
    if path.is_dir():
        raise InputError(f"{path}: this is a folder, and a file is needed")
    try:
        with path.open("rb") as file:
            data = file.read(MAX_MEGABYTES * 2**20 + 1)
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}") from error
    if len(data) > MAX_MEGABYTES * 2**20:
        raise InputError(f"{path}: larger than the limit of {MAX_MEGABYTES} MiB")
    try:
        return data.decode(json.detect_encoding(data), errors)
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise InputError(f"{path}:{line}: this is not {error.encoding} text. Save the file as UTF-8") from error


def write_atomically(path: Path, text: str) -> None:
    """Leave either the old file or the whole new one."""
    target = path.resolve()  # a link stays a link
    draft = target.with_name(f".{target.name}.{os.urandom(4).hex()}")
    try:
        with draft.open("x", encoding="utf-8", newline="\n") as file:
            file.write(text)
            file.flush()
            os.fsync(file.fileno())
        if target.exists():
            draft.chmod(stat.S_IMODE(target.stat().st_mode))
        draft.replace(target)
    except OSError as error:
        raise InputError(f"{path}: cannot be written: {error.strerror}") from error
    finally:
        draft.unlink(missing_ok=True)
