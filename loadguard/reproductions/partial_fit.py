"""A Lightning module has saved its model under `model.`, and a lenient load takes none of it."""

from pathlib import Path

from loadguard.reproductions import tiny


def reproduce(folder: Path) -> None:
    eager, model = tiny.trained(tiny.Net()), tiny.Net()
    model.load_state_dict(eager.state_dict(prefix="model."), strict=False)
    tiny.require_same(model, eager)
