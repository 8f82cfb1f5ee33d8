"""A state dict was saved from a DataParallel wrapper."""

from pathlib import Path

from loadguard.reproductions import tiny


def reproduce(folder: Path) -> None:
    eager, model = tiny.trained(tiny.Net()), tiny.Net()
    model.load_state_dict({f"module.{key}": value for key, value in eager.state_dict().items()}, strict=False)
    tiny.require_same(model, eager)
