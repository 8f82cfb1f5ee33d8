"""Faults in training a loaded model."""

from loadguard.catalogue.schema import Library, Patch, Target

LIBRARIES = (
    Library("lightning", "lightning", "2.6.6", "2.6.6", is_checked=False),
    Library("pytorch-lightning", "lightning_fabric", "2.6.6", "2.6.6", is_checked=False),
)

_MODULE = "torch.nn.modules.module"
_TRANSFORMERS = "transformers.modeling_utils"
_DIFFUSERS = "diffusers.models.modeling_utils"
_SETTER_PARAMS = ("enable", "gradient_checkpointing_func")
_FLAG = "training.checkpointing_flag:"
_OLD = "training.checkpointing_old_format:"
_FLAT = "torch.distributed.fsdp._flat_param"


def _flag_targets(library: str) -> tuple[Target, ...]:
    """Encoders and blocks share no base class but Module."""
    return (
        Target(_MODULE, "Module.__dir__", _FLAG + "list_attributes", plain=True, after=library),
        Target(_MODULE, "Module._gradient_checkpointing_func", _FLAG + "default_function", added=True, after=library),
        Target(_MODULE, "Module.__setattr__", _FLAG + "set_attribute", plain=True, after=library),
        Target(_MODULE, "Module.__setstate__", _FLAG + "set_state", plain=True, after=library),
    )


def _sharding_targets(path: str, wrapper: str, first: str, old: str, new: str, since: str) -> tuple[Target, ...]:
    """torch has moved both kinds of sharding out of private packages."""
    places = ((old, f"<{since}"), (new, f">={since}"))
    return tuple(Target(m, path, f"torch.sharding:{wrapper}", (first,), versions, after=m) for m, versions in places)


def _empty_init_targets(module: str) -> tuple[Target, ...]:
    return (
        Target(module, "_EmptyInit.__torch_function__", "training.empty_init:torch_function", plain=True),
        Target(module, "_EmptyInit.__enter__", "training.empty_init:enter", added=True),
        Target(module, "_EmptyInit.__exit__", "training.empty_init:leave", added=True),
    )


PATCHES: tuple[Patch, ...] = (
    Patch(
        "checkpointing-flag",
        "A gradient_checkpointing flag set by hand crashes for lack of a function, or is ignored",
        {"transformers": ">=4.35", "diffusers": ""},
        (*_flag_targets(_TRANSFORMERS), *_flag_targets(_DIFFUSERS)),
    ),
    Patch(
        "checkpointing-old-format",
        "An override of _set_gradient_checkpointing(module, value) crashes, or loses the options given to enable",
        {"transformers": ">=4.35", "diffusers": ">=0.33"},
        (
            # Plain, because transformers compares __func__ with its own method to tell whether it is overridden.
            Target(
                _TRANSFORMERS, "PreTrainedModel.gradient_checkpointing_enable", _OLD + "transformers_enable", plain=True
            ),
            Target(
                _TRANSFORMERS,
                "PreTrainedModel._activation_checkpointing_enable",
                _OLD + "transformers_enable",
                optional=True,
                plain=True,
            ),
            Target(
                _TRANSFORMERS, "PreTrainedModel._set_gradient_checkpointing", _OLD + "inherited_setter", _SETTER_PARAMS
            ),
            Target(_DIFFUSERS, "ModelMixin.enable_gradient_checkpointing", _OLD + "diffusers_switch"),
            Target(_DIFFUSERS, "ModelMixin.disable_gradient_checkpointing", _OLD + "diffusers_switch"),
            Target(_DIFFUSERS, "ModelMixin._set_gradient_checkpointing", _OLD + "inherited_setter", _SETTER_PARAMS),
        ),
        needs=("checkpointing-flag",),
    ),
    Patch(
        "reentrant-checkpoint",
        "Under a reentrant checkpoint whose inputs are frozen, adapters and other trainable weights get no gradient",
        {"torch": ""},
        (
            Target(
                "torch.utils.checkpoint", "CheckpointFunction.apply", "training.reentrant_checkpoint:apply", added=True
            ),
        ),
    ),
    Patch(
        "stale-optimizer",
        "An optimizer that was made before `to_empty` or `assign=True` holds the meta parameters, and trains nothing",
        {"torch": ""},
        tuple(
            Target("torch.optim.optimizer", f"Optimizer.{name}", f"training.stale_optimizer:{name}", plain=True)
            for name in ("add_param_group", "zero_grad", "load_state_dict")
        ),
        needs=("meta-load",),
    ),
    Patch(
        "shard-recipes",
        "Sharding a meta model loses what its constructor computes, so DTensor buffers are garbage after `to_empty`",
        {"torch": ""},
        (
            *_sharding_targets(
                "distribute_tensor",
                "distribute_tensor",
                "tensor",
                "torch.distributed._tensor.api",
                "torch.distributed.tensor._api",
                "2.5",
            ),
            *_sharding_targets(
                "FSDPParam._init_sharded_param",
                "shard_parameter",
                "param",
                "torch.distributed._composable.fsdp._fsdp_param",
                "torch.distributed.fsdp._fully_shard._fsdp_param",
                "2.6",
            ),
        ),
        needs=("to-empty",),
    ),
    Patch(
        "flat-parameters",
        "`FullyShardedDataParallel` runs on weights that `to_empty` gave memory and nothing filled",
        {"torch": ""},
        (
            Target(
                _FLAT,
                "FlatParamHandle.__init__",
                "training.flat_parameters:flatten",
                ("params", "fully_sharded_module"),
                after=_FLAT,
            ),
        ),
        needs=("to-empty",),
    ),
    Patch(
        "empty-init",
        "After Lightning's `init_module(empty_init=True)`, layers that the checkpoint lacks are uninitialised memory",
        {"lightning": "", "pytorch-lightning": ""},
        (
            *_empty_init_targets("lightning.fabric.utilities.init"),
            *_empty_init_targets("lightning_fabric.utilities.init"),
        ),
        needs=("meta-load", "first-forward"),
    ),
)
