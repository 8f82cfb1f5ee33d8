"""Faults in loading an adapter."""

from loadguard.catalogue.schema import Patch, Target

_SET_STATE = Target(
    "peft.utils.save_and_load",
    "set_peft_model_state_dict",
    "adapters.peft:set_state",
    ("model", "peft_model_state_dict"),
)
_LOADERS = "diffusers.loaders"
_DIFFUSERS = "adapters.diffusers:"
_ADAPTER_MIXIN = Target("transformers.integrations.peft", "PeftAdapterMixin.load_adapter", "adapters.peft:load_adapter")

PATCHES = (
    Patch(
        "peft-adapter-keys",
        "An adapter whose keys have CLIP's old `text_model.` level, or a wrapper's prefix, loads as nothing.",
        {"peft": ">=0.21"},
        (_SET_STATE,),
    ),
    Patch(
        "whole-adapter",
        "An adapter reaches no layer or only some, changes another adapter, or leaves the model broken when it fails.",
        {"peft": ""},
        (
            _SET_STATE,
            Target(
                "peft.tuners.tuners_utils",
                "BaseTuner.inject_adapter",
                "adapters.peft:inject_adapter",
                ("model", "adapter_name"),
            ),
            *(
                Target(module, f"{owner}.{method}", "adapters.peft:load_adapter")
                for module, owner in (("peft.peft_model", "PeftModel"), ("peft.mixed_model", "PeftMixedModel"))
                for method in ("from_pretrained", "load_adapter")
            ),
            _ADAPTER_MIXIN._replace(after="transformers.modeling_utils"),
            *(
                Target(f"{_LOADERS}.{module}", f"*.{method}", _DIFFUSERS + wrapper, versions=versions)
                for module, versions in (("lora", "<0.30"), ("lora_pipeline", ">=0.30"))
                for method, wrapper in (
                    ("load_lora_weights", "load_into_pipeline"),
                    ("lora_state_dict", "read_for_pipeline"),
                )
            ),
            Target(f"{_LOADERS}.unet", "UNet2DConditionLoadersMixin.load_attn_procs", _DIFFUSERS + "load_into_model"),
            Target(
                f"{_LOADERS}.peft",
                "PeftAdapterMixin.load_lora_adapter",
                _DIFFUSERS + "load_into_model",
                versions=">=0.32",
            ),
            Target(f"{_LOADERS}.lora_base", "_fetch_state_dict", _DIFFUSERS + "read_for_model", versions=">=0.32"),
        ),
        needs=("peft-adapter-keys", "state-dict-keys", "pretrained-tensors"),
    ),
    Patch(
        "lora-ranks",
        "A LoRA with several ranks and no alphas gets a wrong scale in some of its layers.",
        {"diffusers": "<0.40"},
        (
            Target(
                "diffusers.utils.peft_utils", "get_peft_kwargs", _DIFFUSERS + "lora_settings", ("network_alpha_dict",)
            ),
        ),
    ),
)
