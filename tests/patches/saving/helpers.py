"""Tiny models of each library behind one interface, and a way to step through the file operations of a save."""

import contextlib
import copy
import functools
import inspect
import os
import re
import sys
import threading
from pathlib import Path

import pytest

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

from loadguard.reproductions import Wrong, tiny  # noqa: E402

FILE_EVENTS = re.compile(r"open|os\.(mkdir|rename|link|symlink|remove|rmdir|chmod|chown|utime)")
_listening = threading.local()


def llama(**options):
    sizes = {**tiny.SMALL, "vocab_size": 32, "num_key_value_heads": 2, **options}
    return tiny.trained(transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes)))


def vae(**options):
    diffusers = pytest.importorskip("diffusers")
    return tiny.trained(diffusers.AutoencoderKL(block_out_channels=(4,), norm_num_groups=2, **options))


def pipeline(layers=1):
    diffusers = pytest.importorskip("diffusers")
    unet = diffusers.UNet2DModel(
        block_out_channels=(4,),
        down_block_types=("DownBlock2D",),
        up_block_types=("UpBlock2D",),
        layers_per_block=layers,
        norm_num_groups=2,
        attention_head_dim=2,
    )
    vqvae = diffusers.VQModel(block_out_channels=(4,), norm_num_groups=2, num_vq_embeddings=4)
    return diffusers.LDMPipeline(tiny.trained(vqvae), tiny.trained(unet), diffusers.DDIMScheduler(10 * layers))


def lora(base, **options):
    peft = pytest.importorskip("peft")
    options = {"r": 2, "target_modules": ["q_proj"], "init_lora_weights": False, **options}
    return peft.get_peft_model(base, peft.LoraConfig(**options)).eval()


def to_meta(layer):
    layer.weight = torch.nn.Parameter(torch.empty_like(layer.weight, device="meta"))


def partition(layer):
    """A stand-in for what ZeRO-3 leaves on each rank."""
    layer.weight.ds_numel = layer.weight.numel()
    layer.weight.data = torch.empty(0)


class Kind:
    """An old and a new model that differ in their weights and in their shapes."""

    def __init__(self, library):
        self.library = library
        if library == "peft":
            self.base = llama()
            self.old, self.new = (lora(copy.deepcopy(self.base), r=r) for r in (2, 3))
        else:
            build, option, value = {
                "transformers": (llama, "intermediate_size", 24),
                "diffusers": (vae, "latent_channels", 2),
                "pipeline": (pipeline, "layers", 2),
            }[library]
            self.old, self.new = build(), build(**{option: value})

    def options(self, layout):
        options = {
            "single": {},
            "shards": {"max_shard_size": "9KB"},
            "more shards": {"max_shard_size": "5KB"},
            "pickle": {"safe_serialization": False},
        }[layout]
        if not options.keys() <= inspect.signature(self.new.save_pretrained).parameters.keys():
            pytest.skip(f"this version cannot save {layout}")
        return options

    def load(self, folder):
        if self.library == "peft":
            return type(self.new).from_pretrained(copy.deepcopy(self.base), str(folder))
        return type(self.new).from_pretrained(str(folder))

    def which(self, folder):
        loaded = tiny.components(self.load(folder))
        for name in ("old", "new"):
            with contextlib.suppress(Wrong):
                for part, model in tiny.components(getattr(self, name)).items():
                    tiny.require_same(loaded[part], model)
                return name
        return "a mix"


def contents(folder, hidden=True):
    """name -> bytes. Without `hidden`, what a loader can reach."""
    paths = {str(path.relative_to(folder)): path for path in Path(folder).rglob("*")}
    if hidden:
        return {name: path.read_bytes() if path.is_file() else None for name, path in paths.items()}
    return {name: path.read_bytes() for name, path in paths.items() if path.is_file() and not name.startswith(".")}


def links(folder):
    return {str(path.relative_to(folder)): os.readlink(path) for path in Path(folder).rglob("*") if path.is_symlink()}


@functools.cache
def _listen():
    def hook(event, arguments):
        if (listener := getattr(_listening, "to", None)) and FILE_EVENTS.fullmatch(event):
            _listening.to = None
            try:
                listener(event, arguments)
            finally:
                _listening.to = listener

    sys.addaudithook(hook)


@contextlib.contextmanager
def before_each_file_operation(folder, action, reads=True):
    """Calls `action(event)` before this thread opens, makes, moves or removes anything in `folder`."""

    def listener(event, arguments):
        if event == "open" and not (reads or arguments[2] & (os.O_WRONLY | os.O_RDWR)):
            return
        is_by_descriptor = event in ("os.remove", "os.rmdir") and arguments[1] != -1
        if is_by_descriptor or any(str(argument).startswith(str(folder)) for argument in arguments[:2]):
            action(event)

    _listen()
    _listening.to = listener
    try:
        yield
    finally:
        _listening.to = None
