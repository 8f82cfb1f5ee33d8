"""A model with a tie is built under `init_empty_weights`."""

from pathlib import Path

from loadguard.reproductions import Wrong, tiny


def reproduce(folder: Path) -> None:
    from accelerate import init_empty_weights

    with init_empty_weights():
        model = tiny.Net()
    if model.head.weight is not model.embed.weight:
        raise Wrong("head.weight is not tied to embed.weight")
