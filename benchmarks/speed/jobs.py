"""What is timed. A job does its imports and set-up, and returns the function to time."""

import copy
import functools
import gc
import importlib.util
import json
import re
import sys
import time
import warnings
from pathlib import Path

import torch
from torch import nn

import loadguard


def built(build, context=lambda: torch.device("meta")):
    with context():
        return build()


def assigning(recipe, build, file):
    """Build with no weights, by the recipe "meta" or "empty weights", and assign those of the file."""
    import accelerate
    from safetensors.torch import load_file

    def load():
        model = built(build) if recipe == "meta" else built(build, accelerate.init_empty_weights)
        model.load_state_dict(load_file(file), assign=True)
        return model

    return load


def open_clip_recipe(recipe, name, file):
    import accelerate
    import open_clip

    def build():
        return open_clip.CLIP(**config)

    config = open_clip.get_model_config(name)

    def dispatch():
        model = built(build, accelerate.init_empty_weights)
        return accelerate.load_checkpoint_and_dispatch(model, file, device_map={"": "cpu"})

    return {
        "meta": assigning("meta", build, file),
        "empty weights": assigning("empty weights", build, file),
        "dispatch": dispatch,
        "own": lambda: open_clip.create_model(name, pretrained=file),
    }[recipe]


def from_pretrained(library, class_name, folder, is_subclassed):
    module = __import__(library)
    module.utils.logging.disable_progress_bar()
    model_class = getattr(module, class_name)
    if is_subclassed:  # a user's class is recorded, and a library's own may not be
        model_class = type(class_name, (model_class,), {"__module__": __name__})
    if library == "diffusers":  # or the first load would be mostly imports
        from diffusers.pipelines.stable_diffusion import safety_checker  # noqa: F401
    return lambda: model_class.from_pretrained(folder)


def encoder(width=64):
    return nn.Sequential(*(nn.TransformerEncoderLayer(width, 4, 2 * width, batch_first=True) for _ in range(12)))


def construction(width):
    return lambda: encoder(width)


def forward():
    state = encoder().state_dict()
    if set(loadguard.status().values()) == {"skipped"}:
        model = encoder()
    else:
        with torch.device("meta"):
            model = encoder()
    model.load_state_dict(state, assign=True)
    inputs = torch.ones(1, 4, 64)
    return lambda: [model(inputs).shape for _ in range(20)]


def without_meta(what):
    """One step of a program that never uses meta, in a process that has imported transformers' models."""
    if importlib.util.find_spec("transformers"):
        importlib.import_module("transformers.modeling_utils")
    width = 512 if what == "load_state_dict, wide" else 64
    model, tensor = encoder(width), torch.ones(4)
    state = encoder(width).state_dict()  # torch would not copy the model's own tensors
    if what == "load_state_dict, large list":
        model.replay = [(tensor, index) for index in range(50_000)]

    def on_the_cpu():
        with torch.device("cpu"):
            return [tensor + tensor for _ in range(2000)]

    return {
        "setting a tensor attribute": lambda: [setattr(model, "last", tensor) for _ in range(5000)],
        "ops under a CPU context": on_the_cpu,
        ".to()": lambda: [model.to(dtype) for dtype in (torch.float64, torch.float32)],
        "deepcopy": lambda: [copy.deepcopy(model)],
    }.get(what, lambda: model.load_state_dict(state))


def experts(tensors, collects):
    if not collects:
        gc.disable()

    def build():
        layers = (nn.ModuleList(nn.Linear(8, 8, bias=False) for _ in range(tensors // 50)) for _ in range(50))
        return nn.ModuleList(layers)

    state = build().state_dict()

    def load():
        with torch.device("meta"):
            model = build()
        model.load_state_dict(state, assign=True)
        return model

    return load


def mixture():
    def expert():
        return nn.ModuleDict({name: nn.Linear(16, 16, bias=False) for name in ("gate", "up", "down")})

    return nn.ModuleList(nn.ModuleList(expert() for _ in range(160)) for _ in range(50))


def mixture_load(recipe, file):
    return assigning(recipe, mixture, file)


def largest_build():
    from transformers import DeepseekV3Config, DeepseekV3ForCausalLM

    config = DeepseekV3Config()
    return lambda: built(lambda: DeepseekV3ForCausalLM(config))


def llama_config():
    from transformers import LlamaConfig

    sizes = {"hidden_size": 576, "intermediate_size": 1536, "num_attention_heads": 9, "num_key_value_heads": 3}
    return LlamaConfig(num_hidden_layers=30, tie_word_embeddings=True, **sizes)


def initialise(name, is_materialized):
    from transformers import BertConfig, BertModel, GPT2Config, GPT2Model, LlamaForCausalLM

    build = {
        "Llama, 125M": functools.partial(LlamaForCausalLM, llama_config()),
        "BERT base": functools.partial(BertModel, BertConfig()),
        "24 encoder layers, 512 wide": lambda: nn.Sequential(*(nn.TransformerEncoderLayer(512, 8) for _ in range(24))),
        "tiny GPT-2": functools.partial(GPT2Model, GPT2Config(n_layer=2, n_embd=24, vocab_size=99)),
    }[name]
    return (lambda: loadguard.materialize(built(build), "cpu", seed=0)) if is_materialized else build


def megabytes(field):
    # getrusage would report the parent's peak if that was higher.
    return int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1]) / 1024


def main():
    """Runs the job once for each line of input, and answers with a line of figures."""
    job, arguments, guarded = json.loads(sys.argv[1])
    warnings.simplefilter("ignore")
    if guarded:
        loadguard.install(strict=True)
    run = globals()[job](*arguments)
    before, peak = megabytes("VmRSS"), 0
    gc.collect()  # or a collection of the libraries' own objects lands in one run and not in another
    print("{}", flush=True)
    for _ in sys.stdin:
        start = time.perf_counter()
        result = run()
        seconds = time.perf_counter() - start
        if not peak:  # mapped weights count once they have been read
            parts = getattr(result, "components", {"": result}).values()
            weights = (weight for part in parts if isinstance(part, nn.Module) for weight in part.parameters())
            [weight.sum() for weight in weights if not weight.is_meta]
            peak = megabytes("VmHWM")
        result = parts = None
        gc.collect()
        print(json.dumps({"time": seconds, "peak": peak, "added": max(peak - before, 1)}), flush=True)


if __name__ == "__main__":
    main()
