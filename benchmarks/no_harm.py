"""Load real checkpoints without and with loadguard, and show that nothing differs.

python benchmarks/no_harm.py [NAME ...]

Each side runs in a fresh process. Compared: the bits, dtype, device and sharing of every tensor, each module's class,
attributes and hooks, the random generators, the default dtype, warnings and log messages. loadguard must log nothing,
unless it has filled a tensor that stock leaves unfilled. Downloads about 4 GB on the first run.
Exits with 1 on any difference.
"""

import argparse
import hashlib
import importlib.util
import json
import logging
import logging.handlers
import os
import random
import subprocess
import sys
import tempfile
import warnings
from pathlib import Path

import numpy
import torch

import loadguard

BERT = "google-bert/bert-base-uncased"
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
GPT2 = "openai-community/gpt2"
UNFILLED = "unfilled"


def pretrained(class_name, repository, **options):
    def load(folder):
        import transformers

        return getattr(transformers, class_name).from_pretrained(repository, use_safetensors=True, **options)

    return "transformers", load


def peft_adapter(folder):
    from peft import PeftModel
    from transformers import AutoModelForCausalLM

    return PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(SMOL), folder / "adapter")


def save_adapter(folder):
    from peft import LoraConfig, get_peft_model
    from transformers import AutoModelForCausalLM

    config = LoraConfig(target_modules=["q_proj", "v_proj"], init_lora_weights=False)
    get_peft_model(AutoModelForCausalLM.from_pretrained(SMOL), config).save_pretrained(folder / "adapter")


def sentence_transformer(folder):
    from sentence_transformers import SentenceTransformer

    return SentenceTransformer("sentence-transformers/all-MiniLM-L6-v2", device="cpu")


def timm_resnet(folder):
    import timm

    return timm.create_model("resnet18.a1_in1k", pretrained=True)


# name -> (the library it needs, the load)
LOADS = {
    "bert": pretrained("AutoModelForMaskedLM", BERT),
    "bert, new head": pretrained("AutoModelForSequenceClassification", BERT, num_labels=3),
    "distilbert": pretrained("AutoModel", "distilbert/distilbert-base-uncased"),
    "roberta, new pooler": pretrained("AutoModel", "FacebookAI/roberta-base"),
    "gpt2": pretrained("AutoModelForCausalLM", GPT2),
    "gpt2, float16 and device_map": pretrained("AutoModelForCausalLM", GPT2, torch_dtype=torch.half, device_map="cpu"),
    "llama, bfloat16": pretrained("AutoModelForCausalLM", SMOL, torch_dtype=torch.bfloat16),
    "t5": pretrained("AutoModelForSeq2SeqLM", "google-t5/t5-small"),
    "resnet": pretrained("AutoModelForImageClassification", "microsoft/resnet-50"),
    "vit, resized head": pretrained(
        "AutoModelForImageClassification", "google/vit-base-patch16-224", num_labels=3, ignore_mismatched_sizes=True
    ),
    "dinov2": pretrained("AutoModel", "facebook/dinov2-small"),
    "siglip": pretrained("AutoModel", "google/siglip-base-patch16-224"),
    "whisper": pretrained("AutoModelForSpeechSeq2Seq", "openai/whisper-tiny"),
    "wav2vec2": pretrained("AutoModelForCTC", "facebook/wav2vec2-base-960h"),
    "peft adapter": ("peft", peft_adapter),
    "sentence-transformers": ("sentence_transformers", sentence_transformer),
    "timm resnet": ("timm", timm_resnet),
}


def digest(data):
    return hashlib.sha1(data, usedforsecurity=False).hexdigest()


def describe(model):
    """{what: its state} for every module and tensor."""
    facts, first_names = {}, {}
    for path, module in model.named_modules(remove_duplicate=False):
        hooks = len(module._forward_pre_hooks) + len(module._forward_hooks)
        facts[f"module {path}"] = [type(module).__qualname__, module.training, hooks, sorted(vars(module))]
        for key, tensor in {**module._parameters, **module._buffers, **vars(module)}.items():
            if isinstance(tensor, torch.Tensor):
                name = f"{path}.{key}".lstrip(".")
                is_unfilled = tensor.is_meta or tensor.isnan().any()
                bits = UNFILLED if is_unfilled else digest(tensor.detach().flatten().view(torch.uint8).numpy())
                layout = type(tensor), tensor.dtype, tensor.device, tensor.shape, tensor.stride(), tensor.requires_grad
                ties = [first_names.setdefault(shared, name) for shared in (id(tensor), ("data", tensor.data_ptr()))]
                facts[name] = [bits, repr(layout), ties, sorted(vars(tensor))]
    return facts


def observe(load, folder):
    heard = logging.handlers.BufferingHandler(10_000)
    loggers = [logging.getLogger(name) for name in ("", "transformers", "loadguard")]
    for logger in loggers:
        logger.addHandler(heard)
    random.seed(0)
    numpy.random.seed(0)
    torch.manual_seed(0)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        model = load(folder)
    for logger in loggers:
        logger.removeHandler(heard)
    # The hub client reports on the network, which differs from run to run.
    records = [record for record in heard.buffer if not record.name.startswith(("huggingface_hub", "httpx"))]
    ours = [record for record in records if record.name == "loadguard"]
    return describe(model) | {
        "loadguard's log": sorted({record.getMessage() for record in ours}),
        "random generators": [digest(torch.get_rng_state().numpy()), random.random(), numpy.random.random()],
        "default dtype": str(torch.get_default_dtype()),
        "warnings": [f"{warning.category.__name__}: {warning.message}" for warning in caught],
        "log messages": [f"{r.name} {r.levelname}: {r.getMessage()}" for r in records if r not in ours],
    }


def run_side(side, folder, names):
    import transformers.modeling_utils  # noqa: F401  It sets up its logger, and may warn, on the first import.

    logging.getLogger("loadguard").setLevel(logging.DEBUG)
    if side == "guarded":
        loadguard.install(strict=True)
    torch.use_deterministic_algorithms(True)  # torch.empty gives NaN, so memory that stock leaves unfilled shows
    (folder / f"{side}.json").write_text(json.dumps({name: observe(LOADS[name][1], folder) for name in names}))


def in_fresh_process(side, folder, names):
    # Messages list keys in the order of a set.
    environment = {**os.environ, "PYTHONHASHSEED": "0"}
    command = [sys.executable, __file__, "--side", side, "--folder", folder, *names]
    finished = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
    if finished.returncode:
        sys.exit(f"the {side} side failed:\n{finished.stderr[-3000:]}")
    return json.loads((folder / f"{side}.json").read_text())


def compare(name, stock, guarded):
    """Print one line for a load, and its first differences. Returns whether there are none."""
    repaired = [key for key, fact in stock.items() if fact[:1] == [UNFILLED] != guarded.get(key, fact)[:1]]
    excused = {*repaired, "loadguard's log"} if repaired else ()
    different = [key for key in stock | guarded if stock.get(key) != guarded.get(key) and key not in excused]
    messages = len(stock["warnings"]) + len(stock["log messages"])
    print(f"{name:32}{'DIFFERENT' if different else 'same':10}{len(stock):5} items compared, {messages} messages")
    if repaired:
        print(f"    left unfilled by stock, and repaired: {', '.join(repaired)}")
    for key in different[:5]:
        print(f"    {key}\n        stock:   {stock.get(key)}\n        guarded: {guarded.get(key)}")
    return not different


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"{'; '.join(LOADS)} (default: all)")
    parser.add_argument("--side", choices=("stock", "guarded"), help=argparse.SUPPRESS)
    parser.add_argument("--folder", type=Path, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if unknown := set(options.names) - set(LOADS):
        parser.error(f"no such load: {'; '.join(sorted(unknown))}")
    os.environ["HF_HUB_DISABLE_PROGRESS_BARS"] = "1"
    if options.side:
        return run_side(options.side, options.folder, options.names)
    wanted = options.names or list(LOADS)
    names = [name for name in wanted if importlib.util.find_spec(LOADS[name][0])]
    if not names:
        parser.error("the libraries that these loads need are not installed")
    with tempfile.TemporaryDirectory() as folder:
        if "peft adapter" in names:
            save_adapter(Path(folder))
        stock, guarded = (in_fresh_process(side, Path(folder), names) for side in ("stock", "guarded"))
    same = [compare(name, stock[name], guarded[name]) for name in names]
    for name in wanted:
        if name not in names:
            print(f"{name:32}skipped, needs {LOADS[name][0]}")
    return 0 if all(same) else 1


if __name__ == "__main__":
    sys.exit(main())
