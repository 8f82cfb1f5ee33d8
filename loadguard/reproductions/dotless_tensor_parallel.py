"""CLIP's `logit_scale` goes through the step that distributes each tensor. No process group is needed for it."""

from pathlib import Path

from loadguard.reproductions import CannotRun, Wrong, tiny


def reproduce(folder: Path) -> None:
    try:
        from transformers.integrations.tensor_parallel import shard_and_distribute_module
    except ImportError as error:
        raise CannotRun("this transformers has no shard_and_distribute_module") from error

    model = tiny.clip()
    value = model.logit_scale.detach() + 1
    try:
        shard_and_distribute_module(model, value, value, "logit_scale", value.dtype, True, 0, None)
    except RuntimeError as error:
        if "unavailable" in str(error):
            raise CannotRun("this transformers no longer uses shard_and_distribute_module") from error
        raise
    if model.logit_scale != value:
        raise Wrong("logit_scale was not set")
