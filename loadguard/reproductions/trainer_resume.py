"""A vision-language model is saved under older names, and read back as Trainer reads its shards."""

from pathlib import Path

from loadguard.reproductions import tiny


def reproduce(folder: Path) -> None:
    from transformers.trainer import load_sharded_checkpoint

    eager, model = tiny.llava(), tiny.llava()
    eager.save_pretrained(folder, max_shard_size="8KB")
    load_sharded_checkpoint(model, folder, strict=False)
    tiny.require_same(model, eager)
