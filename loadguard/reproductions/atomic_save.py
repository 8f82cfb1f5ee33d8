"""A save fails after its config is written, and another goes over weights that the loader prefers."""

import contextlib
from pathlib import Path
from unittest import mock

from loadguard.reproductions import Wrong, tiny


def reproduce(folder: Path) -> None:
    old, new = tiny.clip_text(), tiny.clip_text()
    old.save_pretrained(folder)
    config = (folder / "config.json").read_bytes()
    new.config.layer_norm_eps = 0.5
    full_disk = OSError(28, "No space left on device")
    with mock.patch("transformers.modeling_utils.safe_save_file", side_effect=full_disk), contextlib.suppress(OSError):
        new.save_pretrained(folder)
    if (folder / "config.json").read_bytes() != config:
        raise Wrong("the old weights have the new config")
    new.save_pretrained(folder, max_shard_size="6KB")
    tiny.require_same(type(new).from_pretrained(folder), new)
