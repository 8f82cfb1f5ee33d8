"""Faults in building and loading a model. Where patches share a target, the later one is the outer wrapper."""

from loadguard.catalogue.schema import Library, Patch, Target

LIBRARIES = (
    Library("torch", "torch", "2.3.1", "2.14.1", hook="torch"),
    Library("transformers", "transformers", "4.39.1", "5.27.1"),
    Library("diffusers", "diffusers", "0.27.2", "0.44.0"),
    Library("accelerate", "accelerate", "0.29.2", "1.16.0"),
    Library("peft", "peft", "0.10.0", "0.22.0"),
    Library("optimum-quanto", "optimum.quanto", "0.2.1", "0.2.7", hook="optimum.quanto"),
)

_MODULE = "torch.nn.modules.module"
_TRANSFORMERS = "transformers.modeling_utils"
_CORE_LOADING = "transformers.core_model_loading"
_INITIALIZATION = "transformers.initialization"
_DIFFUSERS = "diffusers.models.modeling_utils"
_DIFFUSERS_CONFIG = "diffusers.configuration_utils"
_SINGLE_FILE = "diffusers.loaders.single_file"
_ACCELERATE = "accelerate.utils.modeling"

_LOAD = "PreTrainedModel._load_pretrained_model"
_CONVERT = "convert_and_load_state_dict_in_model"
_INITIALIZE_MISSING = "PreTrainedModel._initialize_missing_keys"


def _transformers_loader(wrapper: str) -> Target:
    return Target(_TRANSFORMERS, "PreTrainedModel.from_pretrained", wrapper)


def _diffusers_loader(wrapper: str) -> Target:
    return Target(_DIFFUSERS, "ModelMixin.from_pretrained", wrapper)


def _single_file_loaders(wrapper: str) -> tuple[Target, ...]:
    loaders = (
        (_SINGLE_FILE, "FromSingleFileMixin", ""),
        ("diffusers.loaders.single_file_model", "FromOriginalModelMixin", ">=0.28"),
        ("diffusers.loaders.autoencoder", "FromOriginalVAEMixin", "<0.28"),
        ("diffusers.loaders.controlnet", "FromOriginalControlNetMixin", "<0.28"),
    )
    return tuple(
        Target(module, f"{owner}.from_single_file", wrapper, versions=versions) for module, owner, versions in loaders
    )


def _diffusers_function(name: str, wrapper: str, *params: str) -> tuple[Target, ...]:
    return (
        Target(_DIFFUSERS, name, wrapper, params, versions="<0.28"),
        Target("diffusers.models.model_loading_utils", name, wrapper, params, versions=">=0.28"),
    )


PATCHES = (
    Patch(
        "meta-record",
        "A constructor that reads a tensor value crashes on meta, and what it computes there is lost.",
        {"torch": ""},
        (
            Target("torch.utils._device", "DeviceContext.__torch_function__", "device_context", ("func",), plain=True),
            Target("torch.random", "manual_seed", "manual_seed"),
            Target("torch", "manual_seed", "manual_seed"),  # another function once the compiler has been imported
            Target("torch._tensor", "Tensor.__deepcopy__", "deepcopy", ("memo",), plain=True),
            Target("torch.nn.parameter", "Parameter.__deepcopy__", "deepcopy", ("memo",), plain=True),
        ),
    ),
    Patch(
        "to-empty",
        "`to_empty` and `.to('meta')` turn buffers into garbage, leave tensor attributes on meta and untie weights.",
        {"torch": ""},
        (
            Target(_MODULE, "Module.to_empty", "to_empty", ("device", "recurse")),
            Target(_MODULE, "Module._apply", "apply", ("fn",), plain=True),
        ),
        needs=("meta-record",),
    ),
    Patch(
        "meta-load",
        "`load_state_dict` into meta tensors does nothing, or with `assign` unties weights and leaves buffers on meta.",
        {"torch": ""},
        (Target(_MODULE, "Module.load_state_dict", "load_state_dict", ("state_dict", "strict", "assign")),),
        needs=("meta-record",),
    ),
    Patch(
        "first-forward",
        "A forward pass through meta or never-filled tensors returns garbage.",
        {"torch": ""},
        (
            Target(_MODULE, "Module.register_parameter", "register_parameter", ("name", "param"), plain=True),
            Target(_MODULE, "Module.register_buffer", "register_buffer", ("name", "tensor", "persistent"), plain=True),
            Target(_MODULE, "Module.__getstate__", "getstate", plain=True),
            Target("torch.jit._recursive", "create_script_module", "script", ("nn_module",)),
        ),
    ),
    Patch(
        "state-dict-keys",
        "`load_state_dict(strict=False)` drops keys that have a wrapper's prefix or CLIP's old `text_model.` level.",
        {"torch": ""},
        (Target(_MODULE, "Module.load_state_dict", "load_state_dict", ("state_dict", "strict")),),
    ),
    Patch(
        "peft-adapter-keys",
        "An adapter whose keys have CLIP's old `text_model.` level, or a wrapper's prefix, loads as nothing.",
        {"peft": ">=0.21"},
        (
            Target(
                "peft.utils.save_and_load",
                "set_peft_model_state_dict",
                "set_peft_model_state_dict",
                ("model", "peft_model_state_dict"),
            ),
        ),
    ),
    Patch(
        "empty-weights",
        "`init_empty_weights` unties weights, loses tensors made from parameters, and reaches into other threads.",
        {"accelerate": "", "transformers": ">=4.51,<5", "peft": ">=0.15"},
        (
            Target("accelerate.big_modeling", "init_on_device", "init_on_device", ("device", "include_buffers")),
            Target("transformers.integrations.accelerate", "init_on_device", "init_on_device", ("device",)),
            Target("peft.utils.integrations", "_init_on_device", "peft_init_on_device", ("device",)),
        ),
    ),
    Patch(
        "accelerate-checkpoint",
        "`load_checkpoint_and_dispatch` leaves buffers and tensor attributes on meta, and drops wrapped keys.",
        {"accelerate": ""},
        (
            Target(_ACCELERATE, "load_checkpoint_in_model", "load_checkpoint_in_model", ("model", "checkpoint")),
            Target(_ACCELERATE, "load_state_dict", "read_file", ("checkpoint_file",)),
        ),
        needs=("meta-record",),
    ),
    Patch(
        "disk-offload",
        "A single weight, a buffer or an attention projection that is mapped to disk is never read back.",
        {"accelerate": ""},
        (
            Target("accelerate.big_modeling", "dispatch_model", "dispatch_model", ("device_map", "offload_index")),
            Target("accelerate.hooks", "attach_align_device_hook", "attach_offload_hooks", ("preload_module_classes",)),
        ),
    ),
    Patch(
        "quanto-reload",
        "`requantize` turns the buffers of a meta model into garbage, and unties weights.",
        {"optimum-quanto": ">=0.2.3"},
        (Target("optimum.quanto.quantize", "requantize", "requantize", ("model",)),),
        needs=("to-empty", "meta-load"),
    ),
    Patch(
        "pretrained-keys-4",
        "Keys with a wrapper's prefix, the base model's prefix or a legacy name reach no tensor, or the wrong one.",
        {"transformers": "<5"},
        (Target(_TRANSFORMERS, _LOAD, "load_pretrained_model", ("model", "state_dict", "sharded_metadata")),),
        needs=("pretrained-tensors",),
    ),
    Patch(
        "pretrained-tensors",
        "transformers' `from_pretrained` returns buffers, attributes and new weights as garbage, on meta or untied.",
        {"transformers": ""},
        (
            _transformers_loader("from_pretrained"),
            Target(_TRANSFORMERS, _LOAD, "load_4", ("model", "state_dict", "device_map", "dtype"), "<5"),
            Target(_TRANSFORMERS, "PreTrainedModel._initialize_weights", "initialize_4", ("module",), "<5"),
            Target(_TRANSFORMERS, "set_initialized_submodules", "flag_loaded_4", ("model",), "<4.57"),
            Target(
                _TRANSFORMERS,
                "_load_state_dict_into_model",
                "set_tensors_4",
                ("model_to_load", "start_prefix"),
                "<4.50",
            ),
            Target(_TRANSFORMERS, "_load_parameter_into_model", "set_tensor_4", ("model", "param_name"), ">=4.51,<5"),
            Target(_TRANSFORMERS, _LOAD, "load_5", ("model", "load_config"), ">=5"),
            Target(
                _TRANSFORMERS,
                "PreTrainedModel._move_missing_keys_from_meta_to_device",
                "move_missing_5",
                ("missing_keys",),
                ">=5",
            ),
            Target(_CORE_LOADING, _CONVERT, "convert_5", ("state_dict", "load_config"), ">=5"),
            Target(_TRANSFORMERS, _INITIALIZE_MISSING, "initialize_5", versions=">=5"),
        ),
        needs=("meta-record", "empty-weights"),
    ),
    Patch(
        "diffusers-tensors",
        "diffusers' `from_pretrained` and `from_single_file` return weights on meta, uninitialised or untied.",
        {"diffusers": ""},
        (
            _diffusers_loader("from_pretrained"),
            *_single_file_loaders("from_single_file"),
            Target(_SINGLE_FILE, "load_single_file_sub_model", "single_file_component", ("name",), ">=0.28"),
            Target(
                f"{_SINGLE_FILE}_utils", "create_diffusers_clip_model_from_ldm", "single_file_component", (), ">=0.28"
            ),
            Target(_DIFFUSERS_CONFIG, "ConfigMixin.from_config", "from_config"),
            *_diffusers_function("load_state_dict", "read_file", "checkpoint_file"),
            *_diffusers_function("load_model_dict_into_meta", "load_into_meta", "model", "state_dict"),
        ),
        needs=("empty-weights", "disk-offload"),
    ),
    Patch(
        "skipped-init",
        "`no_init_weights` leaves layers that the checkpoint lacks uninitialised, also those of other threads.",
        {"transformers": "", "diffusers": ">=0.33"},
        (
            Target(_TRANSFORMERS, "no_init_weights", "transformers_4", versions="<5"),
            Target(_INITIALIZATION, "no_init_weights", "transformers_5", versions=">=5"),
            Target(_DIFFUSERS, "no_init_weights", "diffusers"),
        ),
        needs=("pretrained-tensors", "diffusers-tensors"),
    ),
    Patch(
        "pretrained-keys-5",
        "A head's tensor trades places with the base model's, and keys with a wrapper's prefix reach no tensor.",
        {"transformers": ">=5"},
        (
            Target(_CORE_LOADING, _CONVERT, "convert_and_load", ("model", "state_dict", "load_config")),
            Target("transformers.integrations.accelerate", "accelerate_disk_offload", "disk_offload", ("model",)),
        ),
        needs=("pretrained-tensors",),
    ),
    Patch(
        "dotless-loader",
        "A development build of 4.50 dies on a key with no dot: not enough values to unpack.",
        {"transformers": ">=4.49,<4.51"},
        (
            Target(
                _TRANSFORMERS,
                "_load_state_dict_into_meta_model",
                "load_into_meta_model",
                ("model", "state_dict", "start_prefix", "expected_keys", "shard_file"),
                optional=True,
            ),
        ),
        needs=("pretrained-keys-4",),
    ),
    Patch(
        "dotless-tensor-parallel",
        "A tensor-parallel load dies on a key with no dot.",
        {"transformers": ">=4.50,<5.16"},
        (
            Target(
                "transformers.integrations.tensor_parallel",
                "shard_and_distribute_module",
                "shard_and_distribute_module",
                ("model", "param", "parameter_name", "param_casting_dtype"),
            ),
        ),
    ),
    Patch(
        "clip-single-file",
        "`from_single_file` cannot build a CLIP text encoder that has lost its `text_model` level.",
        {"diffusers": ">=0.28,<0.39"},
        (Target(f"{_SINGLE_FILE}_utils", "create_diffusers_clip_model_from_ldm", "create_clip_model", ("cls",)),),
        needs=("diffusers-tensors",),
        only_with={"transformers": ">=5.6"},
    ),
    Patch(
        "clip-lora",
        "A LoRA for a CLIP text encoder that has lost its `text_model` level fails to load, or loses its alphas.",
        {"diffusers": ">=0.32,<0.43"},
        (
            Target(
                "diffusers.loaders.lora_base",
                "_load_lora_into_text_encoder",
                "load_lora_into_text_encoder",
                ("state_dict", "network_alphas", "text_encoder", "prefix"),
            ),
        ),
        only_with={"transformers": ">=5.6"},
    ),
    Patch(
        "init-overwrites",
        "`_init_weights` runs after the load and overwrites loaded weights.",
        {"transformers": ">=5"},
        (Target(_TRANSFORMERS, _INITIALIZE_MISSING, "initialize_missing_keys"),),
    ),
    Patch(
        "meta-init-weights",
        "A model that is built on meta lacks the buffer values that its `_init_weights` sets, and on 5.0 its ties.",
        {"transformers": ">=5"},
        (Target(_TRANSFORMERS, "PreTrainedModel.init_weights", "init_weights"),),
        needs=("to-empty", "meta-load"),
    ),
    Patch(
        "legacy-class",
        "A class written for version 4 crashes or loses its ties: no `post_init`, a list of tied keys, an override.",
        {"transformers": ">=5"},
        (
            Target(
                _TRANSFORMERS,
                "PreTrainedModel.get_expanded_tied_weights_keys",
                "expanded_tied_weights_keys",
                ("all_submodels",),
            ),
            Target(_TRANSFORMERS, "_get_tied_weight_keys", "tied_weight_keys"),
            Target(_TRANSFORMERS, "PreTrainedModel.init_weights", "init_weights"),
            Target("transformers.conversion_mapping", "get_model_conversion_mapping", "conversion_mapping", ("model",)),
            Target(_TRANSFORMERS, "PreTrainedModel._finalize_load_state_dict", "finalize", versions="<5.1"),
            Target(_TRANSFORMERS, "PreTrainedModel._finalize_model_loading", "finalize", versions=">=5.1"),
        ),
        needs=("pretrained-tensors",),
    ),
    Patch(
        "nested-load",
        "A backbone that a constructor loads with `from_pretrained` crashes the outer load, or loses its weights.",
        {"transformers": "", "diffusers": ""},
        (_transformers_loader("from_pretrained"), _diffusers_loader("from_pretrained")),
        needs=("skipped-init",),
    ),
    Patch(
        "damaged-checkpoint",
        "A shard that lacks an indexed key loads silently, and errors for damaged files do not name file and cause.",
        {"transformers": "", "diffusers": "", "accelerate": ""},
        (
            _transformers_loader("from_pretrained"),
            Target(_TRANSFORMERS, _LOAD, "transformers_files", ("state_dict",)),
            Target(_TRANSFORMERS, "load_state_dict", "read_file", ("checkpoint_file",)),
            _diffusers_loader("from_pretrained"),
            *_single_file_loaders("from_pretrained"),
            *_diffusers_function("load_state_dict", "read_file", "checkpoint_file"),
            Target(_ACCELERATE, "load_checkpoint_in_model", "load_checkpoint_in_model", ("model", "checkpoint")),
            Target(_ACCELERATE, "load_state_dict", "read_file", ("checkpoint_file",)),
        ),
        needs=("pretrained-keys-4", "pretrained-keys-5", "diffusers-tensors", "accelerate-checkpoint"),
    ),
    Patch(
        "load-threads",
        "Loads in threads get each other's dtype, and a failed or overlapping load leaves the process changed.",
        {"torch": "", "transformers": "", "diffusers": ""},
        (
            _transformers_loader("in_turn"),
            _diffusers_loader("in_turn"),
            Target("diffusers.pipelines.pipeline_utils", "DiffusionPipeline.from_pretrained", "in_turn"),
            Target("torch", "set_default_dtype", "begin_building"),
            Target("transformers.utils.generic", "ContextManagers.__enter__", "begin_building"),
            Target(_TRANSFORMERS, "_get_torch_dtype", "begin_building", versions=">=4.50,<4.56"),
            Target(_TRANSFORMERS, "_get_dtype", "begin_building", versions=">=4.56"),
            Target(_TRANSFORMERS, _LOAD, "end_building"),
            Target(_TRANSFORMERS, "PreTrainedModel._from_config", "alone"),
            Target(_TRANSFORMERS, "PreTrainedModel.initialize_weights", "alone", versions=">=5"),
            Target(_INITIALIZATION, "no_tie_weights", "no_tie_weights", versions=">=5.1"),
            Target(_INITIALIZATION, "meta_device_safe_creation_ops", "safe_creation_ops", versions=">=5.5"),
            Target(_DIFFUSERS_CONFIG, "ConfigMixin.from_config", "alone"),
            *_diffusers_function("load_state_dict", "end_building"),
        ),
        needs=("skipped-init",),
    ),
)
