"""Faults in saving a model, and in offload folders."""

from loadguard.catalogue import loading
from loadguard.catalogue.schema import Gate, Patch, Target

PREFERS_SHARDS = Gate("diffusers", ">=0.29")

_TRANSFORMERS = "transformers.modeling_utils"
_TRANSFORMERS_HUB = "transformers.utils.hub"
_DIFFUSERS = "diffusers.models.modeling_utils"
_DIFFUSERS_HUB = "diffusers.utils.hub_utils"
_GROUP_OFFLOAD = "diffusers.hooks.group_offloading"


def _save(module: str, owner: str, wrapper: str) -> Target:
    return Target(module, f"{owner}.save_pretrained", f"saving.{wrapper}", ("save_directory",))


_SAVE_TRANSFORMERS = _save(_TRANSFORMERS, "PreTrainedModel", "transformers:save_pretrained")
_SAVE_DIFFUSERS = _save(_DIFFUSERS, "ModelMixin", "diffusers:save_model")
_SAVE_PIPELINE = _save("diffusers.pipelines.pipeline_utils", "DiffusionPipeline", "diffusers:save_pipeline")
_SAVE_PEFT = _save("peft.peft_model", "PeftModel", "peft:save_pretrained")
_FROM_PRETRAINED = tuple(
    {target: None for patch in loading.PATCHES for target in patch.targets if target.path.endswith(".from_pretrained")}
)


def _during_save(module: str, path: str, step: str, *params: str, after: str) -> Target:
    return Target(module, path, f"saving.atomic_save:{step}", params, after=after)


PATCHES = (
    Patch(
        "atomic-save",
        "A save that is stopped leaves a mix of two models, and one that ends leaves older weights or deletes others.",
        {"transformers": "", "diffusers": "", "peft": ""},
        (
            _SAVE_TRANSFORMERS,
            _SAVE_DIFFUSERS,
            _SAVE_PIPELINE,
            _SAVE_PEFT,
            _during_save(_TRANSFORMERS_HUB, "create_and_tag_model_card", "model_card", after=_TRANSFORMERS),
            _during_save(
                _TRANSFORMERS_HUB,
                "PushToHubMixin._upload_modified_files",
                "upload",
                *("working_dir", "files_timestamps"),
                after=_TRANSFORMERS,
            ),
            _during_save(
                "transformers.distributed.mixin",
                "DistributedMixin.barrier_after_gathered_checkpoint_save",
                "barrier",
                after=_TRANSFORMERS,
            )._replace(optional=True),
            _during_save(_DIFFUSERS_HUB, "load_or_create_model_card", "model_card", after=_DIFFUSERS),
            _during_save(_DIFFUSERS_HUB, "PushToHubMixin._upload_folder", "upload", "working_dir", after=_DIFFUSERS),
        ),
    ),
    Patch(
        "stale-weights",
        "A load takes an older single file, although a later save put shards with other weights beside it.",
        {"transformers": "", "diffusers": ""},
        _FROM_PRETRAINED,
    ),
    Patch(
        "saved-values",
        "A save writes meta, never-filled, offloaded or ungathered ZeRO-3 tensors as garbage, or dies halfway.",
        {"transformers": "", "diffusers": ""},
        (_SAVE_TRANSFORMERS, _SAVE_DIFFUSERS, _SAVE_PIPELINE),
    ),
    Patch(
        "shared-save",
        "A model that holds a module or tensor under two names cannot be saved as safetensors.",
        {"transformers": ">=4.40", "diffusers": ""},
        (
            _SAVE_TRANSFORMERS,
            Target(_TRANSFORMERS, "_find_identical", "saving.transformers:find_identical", ("tensors", "state_dict")),
            _SAVE_DIFFUSERS,
        ),
    ),
    Patch(
        "adapter-save",
        "An adapter is saved empty, without values, or without a layer of its base that the next load draws anew.",
        {"peft": ""},
        (
            _SAVE_PEFT,
            _SAVE_TRANSFORMERS._replace(after="peft.peft_model"),
            Target(
                "peft.utils.save_and_load",
                "get_peft_model_state_dict",
                "saving.adapter_save:adapter_state",
                ("model", "state_dict", "adapter_name"),
            ),
        ),
    ),
    Patch(
        "group-offload",
        "Group offload to disk runs with another checkpoint's files, gives NaN for ties, and ignores new weights.",
        {"diffusers": ">=0.35"},
        (
            Target(_GROUP_OFFLOAD, "ModuleGroup._offload_to_disk", "diffusers.group_offload:offload"),
            Target(_GROUP_OFFLOAD, "ModuleGroup._onload_from_disk", "diffusers.group_offload:onload"),
        ),
    ),
)
