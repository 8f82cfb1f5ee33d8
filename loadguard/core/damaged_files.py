"""What is wrong with a checkpoint file, from its first bytes, its size and its index. Never unpickles."""

from __future__ import annotations

import json
import os
import re
import traceback
import zipfile
from collections.abc import Collection, Mapping
from pathlib import Path

from loadguard.report import Finding

_WEIGHTS = (".safetensors", ".bin", ".pt", ".pth", ".ckpt")
_INDEX = re.compile(r"\.index(\.[^./]+)*\.json$")
_SHARD = re.compile(r"-\d+-of-\d+")
_MAX_HEADER_BYTES = 100_000_000  # the limit of the safetensors format
_DEEPEST_SUBFOLDER = 3
_AGAIN = "Download or save it again."


def safetensors_keys(file: str | Path) -> list[str]:
    from safetensors import safe_open

    with safe_open(file, framework="pt") as opened:
        return list(opened.keys())


def _check_safetensors(path: Path) -> None:
    """Raises ValueError, with the cause, if the header does not fit the file."""
    size = path.stat().st_size
    with path.open("rb") as file:
        length = int.from_bytes(file.read(8), "little")
        if size < 9 or length > _MAX_HEADER_BYTES:
            raise ValueError("truncated or not a safetensors file: it has no header")
        if 8 + length > size:
            raise ValueError(f"truncated: {size} bytes, but its header alone takes {8 + length}")
        try:
            entries = json.loads(file.read(length))
            entries.pop("__metadata__", None)
            expected = 8 + length + max((entry["data_offsets"][1] for entry in entries.values()), default=0)
        except (ValueError, AttributeError, LookupError, TypeError) as error:
            raise ValueError("corrupt: its safetensors header cannot be read") from error
    if size != expected:
        raise ValueError(f"{'truncated' if size < expected else 'corrupt'}: {size} bytes, its header says {expected}")


def diagnose(path: Path) -> tuple[str, str] | None:
    """(cause, remedy) if a weights file is damaged."""
    with path.open("rb") as file:
        start = file.read(64)
    if not start:
        return "truncated: the file is empty", _AGAIN
    if start.removeprefix(b"\xef\xbb\xbf").startswith(b"version https://git-lfs"):
        return "a git-LFS pointer, not the weights", "Run `git lfs pull` in that repository."
    if path.suffix == ".safetensors":
        try:
            _check_safetensors(path)
        except ValueError as error:
            return str(error), _AGAIN
    elif start.startswith(b"PK") and not zipfile.is_zipfile(path):
        return "truncated: the archive has no directory at its end", _AGAIN
    elif not start.startswith((b"PK", b"\x80")):
        return "corrupt: not a torch checkpoint", _AGAIN
    return None


def _weight_map(index: Path) -> dict[str, str]:
    """Raises ValueError if the file is no index."""
    content = json.loads(index.read_bytes())
    entries = content.get("weight_map", content) if isinstance(content, dict) else None
    if not isinstance(entries, dict) or not all(isinstance(shard, str) for shard in entries.values()):
        raise ValueError("it has no weight_map")
    return entries


def explain(error: BaseException, where: str, source: object) -> list[Finding]:
    """The damaged files among those that the failed calls were working on.

    Every library version opens its files in other functions, so they are taken from the traceback.
    """
    paths: dict[str, None] = {}
    for frame, _ in traceback.walk_tb(error.__traceback__):
        for value in frame.f_locals.values():
            for item in value[:10_000] if type(value) is list else [value]:
                if issubclass(type(item), (str, Path)) and (str(item).endswith(_WEIGHTS) or _INDEX.search(str(item))):
                    paths[str(item)] = None
    findings = {}
    for name in paths:
        path, problem = Path(name), None
        # A bare name is one that the library was about to join to a folder, unless the user gave it.
        if not os.path.dirname(name) and name != str(source) and Path(str(source)) != Path():
            continue
        if not os.path.isfile(name):
            if _SHARD.search(path.name) and path.name in str(error) and path.parent != Path():
                problem = "missing: the index names this shard", _AGAIN
        elif not os.access(path, os.R_OK):
            continue
        elif _INDEX.search(name):
            try:
                _weight_map(path)
            except ValueError as cause:
                problem = f"corrupt: not a readable shard index ({cause})", _AGAIN
        else:
            problem = diagnose(path)
        if problem:
            findings[path.resolve()] = Finding("damaged", name, *problem, where)
    return list(findings.values())


def lost_keys(files: Mapping[str, Collection[str] | None]) -> tuple[dict[str, str], set[str]]:
    """key -> shard for the keys that the index beside `files` names and no shard has, and the keys that they have.

    Each file comes with its keys if it was read already. Of the others only a safetensors header is looked at.
    """
    read = {file: keys for file, keys in files.items() if keys is not None}
    shards = set(map(Path, files))
    if len(shards) < 2 and not any(_SHARD.search(shard.name) for shard in shards):
        return {}, set()
    # An index may name its shards by a path into a subfolder.
    for folder in list(min(shards).parents)[:_DEEPEST_SUBFOLDER]:
        for index in sorted(path for path in folder.glob("*.index*.json") if _INDEX.search(path.name)):
            try:
                promised = _weight_map(index)
            except (ValueError, OSError):
                continue  # not the index that the library has just read
            if {folder / shard for shard in set(promised.values())} >= shards:
                return _lost_from(promised, folder, read)
    return {}, set()


def _lost_from(
    promised: dict[str, str], folder: Path, read: Mapping[str, Collection[str]]
) -> tuple[dict[str, str], set[str]]:
    present = set().union(*read.values())
    were_read = set(map(Path, read))
    for shard in {shard for key, shard in promised.items() if key not in present}:
        if folder / shard in were_read:
            continue
        if shard.endswith(".safetensors"):
            present.update(safetensors_keys(folder / shard))
        else:
            present.update(key for key in promised if promised[key] == shard)
    return {key: str(folder / shard) for key, shard in promised.items() if key not in present}, present


def lost_key_findings(lost: dict[str, str], where: str) -> list[Finding]:
    return [
        Finding("damaged", key, f"in the index but in no shard: {shard} is overwritten or incomplete", _AGAIN, where)
        for key, shard in lost.items()
    ]
