"""A folder has both a single file and shards, and the loader is about to take the older of two models."""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import Any

from loadguard.catalogue.saving import PREFERS_SHARDS
from loadguard.core.saving.weight_files import PICKLE, SAFETENSORS, hold_the_same
from loadguard.gates import holds
from loadguard.refusal import refuse
from loadguard.report import Finding


def refuse_older_save(cls: type, source: object, options: Mapping[str, Any]) -> None:
    """Only in a local folder: the times of files in the hub's cache are those of their download."""
    if not isinstance(source, (str, os.PathLike)) or not os.path.isdir(source) or options.get("gguf_file"):
        return
    folder = source if isinstance(source, str) else os.path.join(source, options.get("subfolder") or "")
    variant = "" if options.get("variant") is None else f".{options['variant']}"
    is_diffusers = hasattr(cls, "config_name")
    stems = ("diffusion_pytorch_model",) * 2 if is_diffusers else ("model", "pytorch_model")
    forms = list(zip(stems, (SAFETENSORS, PICKLE), strict=True))
    for stem, form in forms[1:] if options.get("use_safetensors") is False else forms:
        single = os.path.join(folder, f"{stem}{variant}.{form}")
        index = os.path.join(folder, f"{stem}.{form}.index{variant}.json")
        present = [file for file in (single, index) if os.path.isfile(file)]
        if len(present) == 2 and not (os.path.islink(single) and os.path.islink(index)):
            reads_index = form == SAFETENSORS or options.get("use_safetensors") is False
            _compare(single, index, cls, takes_index=is_diffusers and reads_index and holds(PREFERS_SHARDS))
        if present or options.get("use_safetensors"):
            return


def _compare(single: str, index: str, cls: type, *, takes_index: bool) -> None:
    # A copy may give both one time. The shards count as newer then: saving a single file would have removed them.
    older, newer = (single, index) if os.path.getmtime(single) <= os.path.getmtime(index) else (index, single)
    if (older == index) == takes_index and hold_the_same(single, index, in_any_dtype=True) is False:
        cause = f"it would be loaded, but {os.path.basename(newer)} beside it is a later save with other weights"
        remedy = "Remove the one that you do not want."
        where = f"{cls.__name__} from {os.path.dirname(single)}"
        refuse([Finding("stale", os.path.basename(older), cause, remedy, where)])
