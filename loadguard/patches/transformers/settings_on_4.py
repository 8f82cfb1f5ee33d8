"""A config that transformers 5 has saved. Version 4 ignores the settings that have moved, and takes its defaults."""

from __future__ import annotations

import copy
import inspect
from typing import Any

from loadguard.refusal import refuse
from loadguard.report import Finding

Settings = dict[str, Any]

_USUAL_THETA = 10000  # what version 4 computes with where a config has no such setting
_THETA = ("rope_theta", "rotary_emb_base", "global_rope_theta", "memory_attention_rope_theta")
_LOCAL_THETA = ("local_rope_theta", "rope_local_base_freq")
_PERIOD = "global_attn_every_n_layers"  # which version 5 spells out in `layer_types`
_SHARE = ("partial_rotary_factor", "rotary_pct")


def is_from_version_5(value: Any) -> bool:
    if isinstance(value, dict):
        is_marked = value.get("rope_parameters") or "__float__" in value or value.get("scale_decoder_outputs") is False
        return bool(is_marked) or any(map(is_from_version_5, value.values()))
    return isinstance(value, list) and any(isinstance(item, dict) and "__float__" in item for item in value)


def translated(cls: Any, saved: Settings, where: str) -> tuple[Settings, list[Finding]]:
    """The same settings under the names that `cls` reads, and those that it would have missed."""
    saved = _with_floats(saved)
    built = cls(**copy.deepcopy(saved))  # its attributes tell which names it reads
    errors = []
    for is_old_form in (False, True):
        translation = _Translation(is_old_form, where)
        settings = translation.of(saved, built, "")
        refuse(translation.lost)
        try:
            cls(**copy.deepcopy(settings))
        except (ValueError, KeyError) as error:  # each class checks `rope_scaling` in a way of its own
            errors.append(error)
        else:
            return settings, translation.moved
    cause = f"a rotary scaling that this version of transformers does not have ({errors[0]})"
    refuse([Finding("mismatch", "rope_parameters", cause, "Upgrade transformers.", where)])
    return saved, []


def _with_floats(value: Any) -> Any:
    """Version 5 writes infinity and NaN as {"__float__": "Infinity"}."""
    if isinstance(value, dict):
        return float(value["__float__"]) if "__float__" in value else {k: _with_floats(v) for k, v in value.items()}
    return list(map(_with_floats, value)) if isinstance(value, list) else value


class _Translation:
    def __init__(self, is_old_form: bool, where: str) -> None:
        self.is_old_form, self.where = is_old_form, where
        self.moved: list[Finding] = []
        self.lost: list[Finding] = []

    def of(self, saved: Settings, built: Any, path: str) -> Settings:
        parts = {key: part for key, part in vars(built).items() if hasattr(part, "to_diff_dict")}
        settings = saved | {
            key: self.of(saved[key], part, f"{path}{key}.")
            for key, part in parts.items()
            if type(saved.get(key)) is dict
        }
        wanted: Settings = {}
        if saved.get("scale_decoder_outputs") is False:  # version 4 scales them exactly when it ties
            wanted["tie_word_embeddings"] = False
        kinds = saved.get("layer_types") or ()
        if _PERIOD in vars(built) and _PERIOD not in saved and "full_attention" in kinds:
            wanted[_PERIOD] = [*kinds, "full_attention"].index("full_attention", 1)
        rope = saved.get("rope_parameters")
        reads_it = "rope_parameters" in inspect.signature(type(built)).parameters
        if rope and isinstance(rope, dict) and not reads_it and not any(saved.get(name) for name in _THETA):
            wanted |= self._rotary(rope, settings, built, parts, path)
        if changed := {name: value for name, value in wanted.items() if getattr(built, name, None) != value}:
            cause = "saved under another name by transformers 5"
            self.moved += [Finding("restored", path + name, cause, where=self.where) for name in changed]
            settings.pop("rope_parameters", None)  # or a later change would be lost on version 5
            settings |= wanted
        return settings

    def _rotary(self, rope: Settings, settings: Settings, built: Any, parts: Settings, path: str) -> Settings:
        main, local = rope.get("full_attention", rope), rope.get("sliding_attention")
        theta = main.get("rope_theta")
        wanted: Settings = {}
        names, local_names = ([name for name in each if name in vars(built)] for each in (_THETA, _LOCAL_THETA))
        holders = [key for key, part in parts.items() if "rope_theta" in vars(part) and key in settings]
        if theta is not None and not names and len(holders) == 1:  # it is in the config of the attention layers
            settings[holders[0]] = {**settings[holders[0]], "rope_theta": theta}
        elif theta is not None:
            wanted |= dict.fromkeys(names, theta)
            self._require(bool(names) or theta == _USUAL_THETA, built, path)
        if local:
            wanted |= dict.fromkeys(local_names, local.get("rope_theta"))
            self._require(bool(local_names) or local.get("rope_theta") == theta, built, path)
            self._require(self._scaling(local, built) in (None, self._scaling(main, built)), built, path)
        if (share := main.get("partial_rotary_factor")) is not None:
            wanted |= {name: share for name in _SHARE if name in vars(built) or (name == _SHARE[0] and share != 1)}
        if "rope_scaling" in vars(built):
            wanted["rope_scaling"] = settings.get("rope_scaling") or self._scaling(main, built)
        else:
            self._require(self._scaling(main, built) is None, built, path)
        return wanted

    def _scaling(self, rope: Settings, built: Any) -> Settings | None:
        kind = rope.get("rope_type", rope.get("type", "default"))
        rest = {k: v for k, v in rope.items() if k not in ("rope_theta", "partial_rotary_factor", "rope_type", "type")}
        if not rest and kind in ("default", "axial"):
            return None
        if self.is_old_form:
            return {"type": kind} | {key: value for key, value in rest.items() if vars(built).get(key) != value}
        return {"rope_type": kind, "type": kind} | rest

    def _require(self, is_met: bool, built: Any, path: str) -> None:
        if not is_met and type(built).__module__.startswith("transformers."):
            cause = "rotary settings that this version of transformers cannot express for this model"
            self.lost.append(Finding("mismatch", f"{path}rope_parameters", cause, "Upgrade transformers.", self.where))
