"""Faults in training a loaded model."""

from loadguard.catalogue.schema import Patch, Target

_MODULE = "torch.nn.modules.module"
_TRANSFORMERS = "transformers.modeling_utils"
_DIFFUSERS = "diffusers.models.modeling_utils"
_SETTER_PARAMS = ("enable", "gradient_checkpointing_func")
_FLAG = "training.checkpointing_flag:"
_OLD = "training.checkpointing_old_format:"


def _flag_targets(library: str) -> tuple[Target, ...]:
    """Encoders and blocks share no base class but Module."""
    return (
        Target(_MODULE, "Module.__dir__", _FLAG + "list_attributes", plain=True, after=library),
        Target(_MODULE, "Module._gradient_checkpointing_func", _FLAG + "default_function", added=True, after=library),
        Target(_MODULE, "Module.__setattr__", _FLAG + "set_attribute", plain=True, after=library),
        Target(_MODULE, "Module.__setstate__", _FLAG + "set_state", plain=True, after=library),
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
)
