"""A module imports a helper that was removed in 4.39."""

import runpy
from pathlib import Path

import transformers.utils  # noqa: F401  A stack without it cannot run this.

from loadguard.reproductions import Wrong


def reproduce(folder: Path) -> None:
    file = folder / "old.py"
    file.write_text("from transformers.utils import is_flash_attn_available\n")
    if not isinstance(runpy.run_path(str(file))["is_flash_attn_available"](), bool):
        raise Wrong("the helper gives no answer")
