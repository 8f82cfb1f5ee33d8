from tests.export.fixtures import build_open_clip, clip_config, export, open_clip_inputs  # noqa: F401
