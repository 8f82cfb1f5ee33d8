"""A config that transformers 4 has saved. Version 5 moves its `rope_theta`, and for some classes leaves it behind."""

from __future__ import annotations

import inspect
from typing import Any

from loadguard.report import Finding


def restore_theta(config: Any, saved: dict[str, Any], where: str, path: str = "") -> list[Finding]:
    parts = {
        k: part for k, part in vars(config).items() if hasattr(part, "to_diff_dict") and type(saved.get(k)) is dict
    }
    repairs = [
        found for key, part in parts.items() for found in restore_theta(part, saved[key], where, f"{path}{key}.")
    ]
    rope, default = vars(config).get("rope_parameters"), getattr(config, "default_theta", None)
    if (
        not isinstance(rope, dict)
        or "rope_parameters" in saved
        or not type(config).__module__.startswith("transformers.")
    ):
        return repairs
    # A theta in the config of the attention layers counts if that class itself has no use for it any more.
    holders = [saved[key] for key, part in parts.items() if "rope_theta" in saved[key] and not _reads_rope(part)]
    thetas = [v for each in ([saved] if "rope_theta" in saved else holders) for k, v in each.items() if _is_theta(k)]
    # A class with a default for each kind of layer has had a setting for each.
    if len(thetas) != 1 or not thetas[0] or isinstance(default, dict) or not _reads_rope(config):
        return repairs
    for entry in [each for each in rope.values() if isinstance(each, dict)] or [rope]:
        if entry.get("rope_theta") == default != thetas[0]:
            entry["rope_theta"] = thetas[0]
            cause = "saved under another name by transformers 4"
            repairs.append(Finding("restored", f"{path}rope_theta", cause, where=where))
    return repairs


def _is_theta(key: str) -> bool:
    return "theta" in key or "base_freq" in key or "emb_base" in key


def _reads_rope(config: Any) -> bool:
    return "rope_parameters" in inspect.signature(type(config)).parameters
