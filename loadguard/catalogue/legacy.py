"""Faults in running model code that was written for an older transformers.

The names that modules have lost are in patches/legacy/removed_names.json, each with the last release that had it.
"""

from loadguard.catalogue.schema import Gate, Patch, Target

_MODELS = "transformers.modeling_utils"
_CONFIGS = "transformers.configuration_utils"

CONVERTS_CUSTOM_CHECKPOINTS = Gate("transformers", "<5.13")
HAS_LAYERED_CACHES = Gate("transformers", ">=4.54")
PASSES_POSITION_IDS = Gate("transformers", ">=5.2")
RENAMES_THE_CACHE = Gate("transformers", ">=5.24")
OMITS_NESTED_DEFAULTS = "<4.50"  # of the release that saved a config

# What classes have lost: name -> the last release that had it. Each is supplied only where it is absent.
REMOVED_FROM_MODELS = {
    **dict.fromkeys(("get_head_mask", "_convert_head_mask_to_5d", "_tie_or_clone_weights"), "4.57"),
    **dict.fromkeys(("get_extended_attention_mask", "invert_attention_mask"), "5.16"),
    "create_extended_attention_mask_for_decoder": "5.16",
    "_extract_past_from_model_output": "4.48",
    "_get_logits_warper": "4.44",
    "_flash_attn_2_can_dispatch": "5.3",
    "_init_backbone": "5.0",
}
REMOVED_FROM_CACHES = {
    "get_max_length": "4.48",
    **dict.fromkeys(("get_usable_length", "seen_tokens", "_seen_tokens"), "4.53"),
    **dict.fromkeys(("key_cache", "value_cache"), "4.55"),
    **dict.fromkeys(("from_legacy_cache", "to_legacy_cache", "__getitem__"), "4.57"),
    "get_max_cache_shape": "5.19",
}

# What is added to the library's classes once old code appears. It stands here so that it comes off with the patches.
_ADDITIONS = Target(_MODELS, "*", "legacy.additions:Additions", custom=True)
_MEETS_A_MODEL = (
    _ADDITIONS,
    Target(_MODELS, "PreTrainedModel.__init__", "legacy.entry:construct", ("config",)),
    Target(_MODELS, "PreTrainedModel.__setstate__", "legacy.entry:set_state", added=True),
    Target(_MODELS, "PreTrainedModel.get_init_context", "legacy.entry:begin_loading", versions=">=5"),
)


def _on_configs(name: str, wrapper: str, versions: str) -> Target:
    return Target(_CONFIGS, f"PreTrainedConfig.{name}", f"legacy.entry:{wrapper}", (), versions, imports_torch=False)


PATCHES = (
    Patch(
        "legacy-imports",
        "Code written for an earlier release dies at the import of a module or helper that has been removed.",
        {"transformers": ""},
        (
            Target(
                "transformers.utils.import_utils",
                "_LazyModule.*",
                "legacy.import_hooks:ImportHooks",
                after="transformers",
                custom=True,
            ),
        ),
    ),
    Patch(
        "legacy-api",
        "A custom model dies on removed config fields, mask helpers and cache methods, or gets the wrong `rope_theta`.",
        {"transformers": ">=4.49"},
        (
            *_MEETS_A_MODEL,
            _on_configs("__init__", "configure", ">=5,<5.4"),
            _on_configs("__post_init__", "configure", ">=5.4"),
            _on_configs("__init_subclass__", "define_config", ">=5.4"),
            _on_configs("get_config_dict", "read_config", ">=5"),
            Target(
                "transformers.utils.generic",
                "check_model_inputs",
                "legacy.entry:check_model_inputs",
                versions=">=5.4",
                optional=True,
                after=_MODELS,
            ),
            Target("transformers.dynamic_module_utils", "get_imports", "legacy.entry:get_imports", imports_torch=False),
        ),
        needs=("legacy-imports",),
    ),
    Patch(
        "legacy-generate",
        "A custom model has no `generate`, or gets a cache, mask and positions that it was not written for.",
        {"transformers": ">=4.52"},
        _MEETS_A_MODEL,
        needs=("legacy-api",),
    ),
    Patch(
        "frozen-parameters",
        "`from_pretrained` makes the parameters trainable that a custom model's constructor froze.",
        {"transformers": ">=5"},
        (
            Target(
                "transformers.core_model_loading",
                "set_param_for_module",
                "legacy.frozen_parameters:set_parameter",
                ("model", "target_name"),
            ),
        ),
    ),
)
