"""Faults in building and loading a model."""

from loadguard.catalogue.schema import Library, Patch, Target, temporary

LIBRARIES = (
    Library("torch", "torch", "2.3.1", "2.16.0", hook="torch"),
    Library("transformers", "transformers", "4.39.1", "5.27.1"),
    Library("diffusers", "diffusers", "0.27.2", "0.44.0"),
    Library("accelerate", "accelerate", "0.29.2", "1.16.0"),
    Library("peft", "peft", "0.10.0", "0.22.0"),
    Library("optimum-quanto", "optimum.quanto", "0.2.1", "0.2.7", hook="optimum.quanto"),
)

_MODULE = "torch.nn.modules.module"
_COMPILER = "torch._dynamo.convert_frame"
_TRANSFORMERS = "transformers.modeling_utils"
_CORE_LOADING = "transformers.core_model_loading"
_INITIALIZATION = "transformers.initialization"
_DIFFUSERS = "diffusers.models.modeling_utils"
_SINGLE_FILE = "diffusers.loaders.single_file"
_ACCELERATE = "accelerate.utils.modeling"

_BASE = "PreTrainedModel."


def _on_module(name: str, wrapper: str, *params: str, plain: bool = False) -> Target:
    return Target(_MODULE, f"Module.{name}", f"torch.{wrapper}", params, plain=plain)


def _on_transformers(path: str, wrapper: str, *params: str, versions: str = "", shortcut: bool = False) -> Target:
    folder = "shortcuts.transformers_load:" if shortcut else "transformers."
    return Target(_TRANSFORMERS, path, folder + wrapper, params, versions, shortcut=shortcut)


def _on_diffusers_function(name: str, wrapper: str, *params: str) -> tuple[Target, ...]:
    return (
        Target(_DIFFUSERS, name, f"diffusers.loader:{wrapper}", params, "<0.28"),
        Target("diffusers.models.model_loading_utils", name, f"diffusers.loader:{wrapper}", params, ">=0.28"),
    )


# The targets that patches share. Their wrappers, in each library's loader.py, call the steps of those that are on.
_LOAD_STATE_DICT = _on_module("load_state_dict", "loader:load_state_dict", "state_dict", "strict", "assign")
_REGISTRATION = (
    _on_module("register_parameter", "registration:register_parameter", "name", "param", plain=True),
    _on_module("register_buffer", "registration:register_buffer", "name", "tensor", "persistent", plain=True),
)
_TRANSFORMERS_LOADER = (
    _on_transformers(_BASE + "from_pretrained", "loader:from_pretrained"),
    _on_transformers(_BASE + "_load_pretrained_model", "loader:load_model", "model", "state_dict"),
    Target(
        "transformers.distributed.mixin",
        "DistributedMixin._load_and_finalize_distributed_pretrained_model",
        "transformers.loader:load_distributed",
        ("device_map",),
        ">=5.20",
        after=_TRANSFORMERS,
    ),
)
_READ_FILE = _on_transformers("load_state_dict", "loader:read_file", "checkpoint_file")
_SHARDED_LOADER = tuple(
    Target(
        module, "load_sharded_checkpoint", "transformers.resume:load_sharded_checkpoint", ("model", "folder"), versions
    )
    for module, versions in ((_TRANSFORMERS, "<5"), ("transformers.trainer_utils", ">=5"))
)
_CONVERT = Target(
    _CORE_LOADING,
    "convert_and_load_state_dict_in_model",
    "transformers.loader:convert_and_load",
    ("model", "state_dict", "load_config"),
    ">=5",
)
_INITIALIZE_MISSING = _on_transformers(_BASE + "_initialize_missing_keys", "loader:initialize_missing", versions=">=5")
_INIT_WEIGHTS = _on_transformers(_BASE + "init_weights", "loader:init_weights")
_DIFFUSERS_LOADER = (
    Target(_DIFFUSERS, "ModelMixin.from_pretrained", "diffusers.loader:from_pretrained"),
    *(
        Target(module, f"{owner}.from_single_file", "diffusers.loader:from_single_file", versions=versions)
        for module, owner, versions in (
            (_SINGLE_FILE, "FromSingleFileMixin", ""),
            ("diffusers.loaders.single_file_model", "FromOriginalModelMixin", ">=0.28"),
            ("diffusers.loaders.autoencoder", "FromOriginalVAEMixin", "<0.28"),
            ("diffusers.loaders.controlnet", "FromOriginalControlNetMixin", "<0.28"),
        )
    ),
    Target(
        "diffusers.configuration_utils", "ConfigMixin.from_config", "diffusers.loader:from_config", after=_DIFFUSERS
    ),
    *_on_diffusers_function("load_state_dict", "read_file", "checkpoint_file"),
)
_CLIP_FROM_SINGLE_FILE = Target(
    f"{_SINGLE_FILE}_utils", "create_diffusers_clip_model_from_ldm", "diffusers.loader:load_clip", ("cls",), ">=0.28"
)
_ACCELERATE_LOADER = (
    Target(_ACCELERATE, "load_checkpoint_in_model", "accelerate.loader:load_checkpoint", ("model", "checkpoint")),
    Target(_ACCELERATE, "load_state_dict", "accelerate.loader:read_file", ("checkpoint_file",)),
)

_DISTRIBUTED_LOADS = tuple(
    Target(module, name, "torch.distributed_checkpoint:load", (parameter,), optional=True, after=module)
    for module, name, parameter in (
        ("torch.distributed.checkpoint.state_dict_loader", "_load_state_dict", "state_dict"),
        ("torch.distributed._state_dict_utils", "_broadcast_state_dict", "local_state_dict"),
    )
)

PATCHES = (
    Patch(
        "meta-record",
        "A constructor that reads a tensor value crashes on meta, and what it computes there is lost.",
        {"torch": ""},
        (
            Target("torch.utils._device", "DeviceContext.__init__", "torch.meta_record:device_context", plain=True),
            Target("torch.random", "_seed_custom_device", "torch.meta_record:seed", ("seed",), plain=True),
            Target("torch._tensor", "Tensor.__deepcopy__", "torch.meta_record:deepcopy", ("memo",), plain=True),
            Target("torch.nn.parameter", "Parameter.__deepcopy__", "torch.meta_record:deepcopy", ("memo",), plain=True),
            temporary("torch._tensor", "Tensor.data"),
        ),
    ),
    Patch(
        "to-empty",
        "`to_empty` and `.to('meta')` turn buffers into garbage, leave tensor attributes on meta and untie weights.",
        {"torch": ""},
        (
            _on_module("to_empty", "to_empty:to_empty", "device", "recurse"),
            *(
                _on_module(name, "to_empty:convert", plain=True)
                for name in ("to", "type", "half", "bfloat16", "float", "double", "cpu", "cuda", "xpu")
            ),
            *_REGISTRATION,
            *_DISTRIBUTED_LOADS,
        ),
        needs=("meta-record",),
    ),
    Patch(
        "meta-load",
        "`load_state_dict` into meta tensors does nothing, or with `assign` unties weights and leaves buffers on meta.",
        {"torch": ""},
        (_LOAD_STATE_DICT, *_REGISTRATION),
        needs=("meta-record",),
    ),
    Patch(
        "first-forward",
        "A forward pass through meta or never-filled tensors returns garbage.",
        {"torch": ""},
        (
            *_REGISTRATION,
            Target(_MODULE, "Module.__reduce_ex__", "torch.first_forward:reduce_ex", added=True),
            Target("torch.jit._recursive", "create_script_module", "torch.first_forward:script", ("nn_module",)),
            Target(_COMPILER, "_compile", "torch.first_forward:compile_frame", optional=True, after=_COMPILER),
        ),
    ),
    Patch(
        "state-dict-keys",
        "`load_state_dict(strict=False)` drops keys that have a wrapper's prefix or CLIP's old `text_model.` level.",
        {"torch": ""},
        (_LOAD_STATE_DICT,),
    ),
    Patch(
        "empty-weights",
        "`init_empty_weights` unties weights, loses tensors made from parameters, and reaches into other threads.",
        {"accelerate": "", "transformers": ">=4.51,<5", "peft": ">=0.15"},
        (
            Target(
                "accelerate.big_modeling",
                "init_on_device",
                "empty_weights:init_on_device",
                ("device", "include_buffers"),
            ),
            Target(
                "transformers.integrations.accelerate", "init_on_device", "empty_weights:init_on_device", ("device",)
            ),
            Target("peft.utils.integrations", "_init_on_device", "empty_weights:peft_init_on_device", ("device",)),
            temporary(_MODULE, "Module.register_parameter", "name", "param", after="accelerate.big_modeling"),
        ),
    ),
    Patch(
        "accelerate-checkpoint",
        "`load_checkpoint_and_dispatch` leaves buffers and tensor attributes on meta, and drops wrapped keys.",
        {"accelerate": ""},
        _ACCELERATE_LOADER,
        needs=("meta-record",),
    ),
    Patch(
        "disk-offload",
        "A single weight, a buffer or an attention projection that is mapped to disk is never read back.",
        {"accelerate": ""},
        (
            Target(
                "accelerate.big_modeling",
                "dispatch_model",
                "accelerate.disk_offload:dispatch_model",
                ("device_map", "offload_index", "state_dict"),
            ),
            Target(
                "accelerate.hooks",
                "attach_align_device_hook",
                "accelerate.disk_offload:attach_offload_hooks",
                ("preload_module_classes",),
            ),
        ),
    ),
    Patch(
        "quanto-reload",
        "`requantize` turns the buffers of a meta model into garbage, and unties weights.",
        {"optimum-quanto": ">=0.2.3"},
        (Target("optimum.quanto.quantize", "requantize", "quanto_reload:requantize", ("model",)),),
        needs=("to-empty", "meta-load"),
    ),
    Patch(
        "pretrained-keys-4",
        "Keys with a wrapper's prefix, the base model's prefix or a legacy name reach no tensor, or the wrong one.",
        {"transformers": "<5"},
        (
            *_TRANSFORMERS_LOADER,
            temporary(_TRANSFORMERS, "load_state_dict", "checkpoint_file"),
            temporary(_TRANSFORMERS, _BASE + "_get_key_renaming_mapping", versions=">=4.50"),
        ),
    ),
    Patch(
        "pretrained-tensors",
        "transformers' `from_pretrained` returns buffers, attributes and new weights as garbage, on meta or untied.",
        {"transformers": ""},
        (
            *_TRANSFORMERS_LOADER,
            _on_transformers(_BASE + "_initialize_weights", "pretrained_tensors_4:initialize", "module", versions="<5"),
            _on_transformers(
                _BASE + "_move_missing_keys_from_meta_to_device",
                "pretrained_tensors_5:move_missing",
                "missing_keys",
                versions=">=5",
            ),
            _INITIALIZE_MISSING,
            _on_transformers("set_initialized_submodules", "flag_loaded", "model", versions="<4.57", shortcut=True),
            _on_transformers(
                "_load_state_dict_into_model",
                "set_tensors",
                "model_to_load",
                "start_prefix",
                versions="<4.50",
                shortcut=True,
            ),
            _on_transformers(
                "_load_parameter_into_model", "set_tensor", "model", "param_name", versions=">=4.51,<5", shortcut=True
            ),
            _on_transformers(_BASE + "get_parameter_or_buffer", "get_tensor", versions=">=4.51,<5", shortcut=True),
            _CONVERT._replace(shortcut=True),
            temporary(_CORE_LOADING, "ThreadPoolExecutor", versions=">=5")._replace(shortcut=True),
        ),
        needs=("meta-record", "empty-weights"),
    ),
    Patch(
        "diffusers-tensors",
        "diffusers' `from_pretrained` and `from_single_file` return weights on meta, uninitialised or untied.",
        {"diffusers": ""},
        (
            *_DIFFUSERS_LOADER,
            Target(_SINGLE_FILE, "load_single_file_sub_model", "diffusers.loader:load_component", ("name",), ">=0.28"),
            _CLIP_FROM_SINGLE_FILE,
            *_on_diffusers_function("load_model_dict_into_meta", "load_into_meta", "model", "state_dict"),
        ),
        needs=("empty-weights", "disk-offload"),
    ),
    Patch(
        "skipped-init",
        "`no_init_weights` leaves layers that the checkpoint lacks uninitialised, also those of other threads.",
        {"transformers": "", "diffusers": ">=0.33"},
        (
            Target(_TRANSFORMERS, "no_init_weights", "skipped_init:transformers_4", versions="<5"),
            Target(_INITIALIZATION, "no_init_weights", "skipped_init:transformers_5", versions=">=5"),
            Target(_DIFFUSERS, "no_init_weights", "skipped_init:diffusers"),
            temporary("torch.nn.init", "*", after=_TRANSFORMERS),  # also where torch's modules import them by name
            temporary(_TRANSFORMERS, "_init_weights", versions="<5"),
            temporary(_TRANSFORMERS, _BASE + "init_weights", versions=">=5"),
        ),
    ),
    Patch(
        "pretrained-keys-5",
        "A head's tensor trades places with the base model's, and keys with a wrapper's prefix reach no tensor.",
        {"transformers": ">=5"},
        (
            *_TRANSFORMERS_LOADER,
            _CONVERT,
            Target(
                "transformers.integrations.accelerate",
                "accelerate_disk_offload",
                "transformers.pretrained_keys_5:disk_offload",
                ("model",),
            ),
            temporary(_CORE_LOADING, "rename_source_key", "source_key"),
        ),
    ),
    Patch(
        "dotless-loader",
        "A development build of 4.50 dies on a key with no dot: not enough values to unpack.",
        {"transformers": ">=4.49,<4.51"},
        (
            _on_transformers(
                "_load_state_dict_into_meta_model",
                "dotless_loader:load_into_meta_model",
                *("model", "state_dict", "start_prefix", "expected_keys", "shard_file"),
            )._replace(optional=True),
        ),
        needs=("pretrained-keys-4", "pretrained-tensors"),
    ),
    Patch(
        "dotless-tensor-parallel",
        "A tensor-parallel load dies on a key with no dot.",
        {"transformers": ">=4.50,<5.16"},
        (
            Target(
                "transformers.integrations.tensor_parallel",
                "shard_and_distribute_module",
                "transformers.dotless_tensor_parallel:shard_and_distribute_module",
                ("model", "param", "parameter_name", "param_casting_dtype"),
            ),
        ),
    ),
    Patch(
        "clip-single-file",
        "`from_single_file` cannot build a CLIP text encoder that has lost its `text_model` level.",
        {"diffusers": ">=0.28,<0.39"},
        (_CLIP_FROM_SINGLE_FILE,),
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
                "diffusers.clip_lora:load_lora_into_text_encoder",
                ("state_dict", "network_alphas", "text_encoder", "prefix"),
            ),
        ),
        only_with={"transformers": ">=5.6"},
    ),
    Patch(
        "init-overwrites",
        "`_init_weights` runs after the load and overwrites loaded weights.",
        {"transformers": ">=5"},
        (*_TRANSFORMERS_LOADER, _INITIALIZE_MISSING),
    ),
    Patch(
        "meta-init-weights",
        "A model that is built on meta lacks the buffer values that its `_init_weights` sets, and on 5.0 its ties.",
        {"transformers": ">=5"},
        (*_TRANSFORMERS_LOADER, _INIT_WEIGHTS),
        needs=("to-empty", "meta-load"),
    ),
    Patch(
        "legacy-class",
        "A class written for version 4 crashes or loses its ties: no `post_init`, a list of tied keys, an override.",
        {"transformers": ">=5"},
        (
            *_TRANSFORMERS_LOADER,
            _INIT_WEIGHTS,
            _on_transformers(
                _BASE + "get_expanded_tied_weights_keys", "legacy_class:expand_tied_keys", "all_submodels"
            ),
            _on_transformers("_get_tied_weight_keys", "legacy_class:tied_weight_keys"),
            Target(
                "transformers.conversion_mapping",
                "get_model_conversion_mapping",
                "transformers.legacy_class:conversion_mapping",
                ("model",),
            ),
            _on_transformers(_BASE + "_finalize_load_state_dict", "legacy_class:finalize", versions="<5.1"),
            _on_transformers(_BASE + "_finalize_model_loading", "legacy_class:finalize", versions=">=5.1"),
        ),
        needs=("pretrained-tensors",),
    ),
    Patch(
        "nested-load",
        "A backbone that a constructor loads with `from_pretrained` crashes the outer load, or loses its weights.",
        {"transformers": "", "diffusers": ""},
        (*_TRANSFORMERS_LOADER, *_DIFFUSERS_LOADER),
        needs=("skipped-init", "pretrained-tensors", "diffusers-tensors"),
    ),
    Patch(
        "damaged-checkpoint",
        "A shard that lacks an indexed key loads silently, and errors for damaged files do not name file and cause.",
        {"transformers": "", "diffusers": "", "accelerate": ""},
        (
            *_TRANSFORMERS_LOADER,
            _READ_FILE,
            *_DIFFUSERS_LOADER,
            *_ACCELERATE_LOADER,
        ),
    ),
    Patch(
        "partial-fit",
        "Part of a model is random while saved tensors that fit it go unused, or fp8 codes lose their scales.",
        {"torch": ""},
        (
            _LOAD_STATE_DICT,
            *_TRANSFORMERS_LOADER,
            _READ_FILE,
            *_DIFFUSERS_LOADER,
            *_ACCELERATE_LOADER,
            *_SHARDED_LOADER,
        ),
        needs=("state-dict-keys", "pretrained-keys-4", "pretrained-keys-5", "pretrained-tensors", "diffusers-tensors"),
    ),
    Patch(
        "trainer-resume",
        "Trainer resumes a vision-language model or a mixture of experts without the weights that it saved.",
        {"transformers": ">=4.52"},
        (
            _LOAD_STATE_DICT._replace(after=_TRANSFORMERS),
            *_SHARDED_LOADER,
            *(
                Target("transformers.trainer", f"Trainer.{name}", "transformers.resume:load_from_checkpoint")
                for name in ("_load_from_checkpoint", "_load_best_model")
            ),
        ),
        needs=("partial-fit",),
    ),
    Patch(
        "config-settings",
        "A folder that another generation of transformers has saved loses its `rope_theta` or other settings.",
        {"transformers": ""},
        (
            Target(
                "transformers.configuration_utils",
                "PretrainedConfig.from_dict",
                "transformers.config:from_dict",
                ("config_dict",),
                imports_torch=False,
            ),
        ),
    ),
    Patch(
        "load-threads",
        "Loads in threads get each other's dtype, and a failed or overlapping load leaves the process changed.",
        {"transformers": "", "diffusers": ""},
        (
            *_TRANSFORMERS_LOADER,
            *_DIFFUSERS_LOADER,
            Target(
                "transformers.utils.generic",
                "ContextManagers.__enter__",
                "load_threads:begin_building",
                after=_TRANSFORMERS,
            ),
            Target(_TRANSFORMERS, "_get_torch_dtype", "load_threads:begin_building", versions=">=4.50,<4.56"),
            Target(_TRANSFORMERS, "_get_dtype", "load_threads:begin_building", versions=">=4.56"),
            Target(_TRANSFORMERS, _BASE + "_from_config", "load_threads:alone"),
            Target(_TRANSFORMERS, _BASE + "initialize_weights", "load_threads:alone", versions=">=5"),
            Target(_INITIALIZATION, "no_tie_weights", "load_threads:no_tie_weights", versions=">=5.1"),
            Target(
                _INITIALIZATION, "meta_device_safe_creation_ops", "load_threads:safe_creation_ops", versions=">=5.5"
            ),
            temporary(_TRANSFORMERS, _BASE + "tie_weights", versions=">=5.1"),
            temporary("torch", "linspace", after=_TRANSFORMERS),
            temporary("torch", "set_default_dtype", after=_TRANSFORMERS),
        ),
        needs=("skipped-init", "empty-weights"),
    ),
)
