"""A shard lacks a key that the index names."""

from pathlib import Path

from loadguard import LoadError
from loadguard.reproductions import Wrong, tiny


def reproduce(folder: Path) -> None:
    from safetensors.torch import load_file

    eager = tiny.clip()
    eager.save_pretrained(folder, max_shard_size="6KB")
    shard = max(folder.glob("*.safetensors"))
    state = {key: value.clone() for key, value in load_file(shard).items()}
    lost = max(state)
    tiny.write({key: value for key, value in state.items() if key != lost}, shard)
    try:
        type(eager).from_pretrained(folder)
    except LoadError as error:
        if shard.name in str(error) and lost in str(error):
            return
    raise Wrong(f"no error names {lost} and its shard")
