"""A sharded save has left the single file of an older model in its folder."""

from pathlib import Path

from loadguard import LoadError
from loadguard.reproductions import Wrong, tiny


def reproduce(folder: Path) -> None:
    old, new = tiny.clip_text(), tiny.clip_text()
    old.save_pretrained(folder / "old")
    new.save_pretrained(folder / "new", max_shard_size="6KB")
    (folder / "old" / "model.safetensors").rename(folder / "new" / "model.safetensors")
    try:
        type(new).from_pretrained(folder / "new")
    except LoadError as error:
        if "model.safetensors.index.json" in str(error):
            return
    raise Wrong("the older model is loaded")
