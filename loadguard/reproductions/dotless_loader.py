"""CLIP's `logit_scale` is loaded into a meta model. No release has this fault: only a development build."""

from pathlib import Path

from loadguard.reproductions import tiny


def reproduce(folder: Path) -> None:
    eager = tiny.clip()
    eager.save_pretrained(folder)
    tiny.require_same(type(eager).from_pretrained(folder, low_cpu_mem_usage=True), eager)
