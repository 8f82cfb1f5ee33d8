"""Fit a pipeline's LoRA to a text encoder that no longer has the `text_model` level that the LoRA's keys name."""

from __future__ import annotations

from typing import Any

from loadguard.core.keys import rerouted
from loadguard.core.loading import loader_call
from loadguard.patches.arguments import Args, Function, Kwargs, named


def load_lora_into_text_encoder(wrapped: Function, _: None, args: Args, kwargs: Kwargs) -> Any:
    call = named(wrapped, args, kwargs)
    encoder = call["text_encoder"]
    if not hasattr(encoder, "text_model"):
        prefix = call.get("prefix") or call.get("text_encoder_name", "text_encoder")
        old, new = f"{prefix}.text_model.", f"{prefix}."
        renamed = {key: new + key[len(old) :] for key in call["state_dict"] if key.startswith(old)}
        loader_call.log(encoder, rerouted(renamed))
        # An alpha under the old name would be dropped, and its layer scaled by another's.
        for name in ("state_dict", "network_alphas"):
            if call.get(name):
                call[name] = {new + k[len(old) :] if k.startswith(old) else k: v for k, v in call[name].items()}
    return wrapped(**call)
