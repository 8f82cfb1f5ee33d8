"""Turn the models of one transformers release into remote code, and compare their outputs on another.

    python benchmarks/legacy_models.py make FOLDER [MODEL_TYPE...]   # with transformers 4
    python benchmarks/legacy_models.py check FOLDER/*                # with any later release

`check --stock` leaves loadguard out.
A model that is too large when shrunk, or does not run on its own release, is left out.
"""

import json
import multiprocessing
import os
import re
import shutil
import sys
import tempfile
import warnings
from pathlib import Path

SCRATCH = tempfile.TemporaryDirectory()
os.environ.update(
    HF_HUB_OFFLINE="1",
    HF_HUB_DISABLE_PROGRESS_BARS="1",
    HF_MODULES_CACHE=SCRATCH.name,
    TRANSFORMERS_VERBOSITY="critical",
)
warnings.simplefilter("ignore")

import torch  # noqa: E402
import torch._dynamo  # noqa: E402  Imported once, before the forks.
import transformers.modeling_utils  # noqa: E402
from safetensors.torch import load_file, save_file  # noqa: E402
from transformers.models.auto import modeling_auto  # noqa: E402

HEADS = {
    "AutoModelForSeq2SeqLM": modeling_auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES,
    "AutoModelForMaskedLM": modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES,
    "AutoModelForCausalLM": modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    "AutoModelForImageClassification": modeling_auto.MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING_NAMES,
}
SIZES = {
    r"(moe_)?intermediate_size|.*ffn?_(dim|hidden_size)|d_ff|dff|n_inner|hidden_dim|shared_expert_\w+_size": 48,
    r"(pooler_)?hidden_size|d_model|n_embd|(emb_|word_embed_proj_)?dim|embedding_size": 32,
    r"(n|num|num_hidden|(num_)?decoder|encoder)_layers?|num_experts_per_tok": 2,
    r"(n|num|\w+_attention|num_key_value)_heads?|(num|num_local|n_routed)_experts|rotary_dim": 4,
    r"head_dim|d_kv": 8,
    r"(decoder_)?vocab_size|max_position_embeddings|n_positions": 128,
    r"pad_token_id": 1,
    r"(bos|eos|decoder_start)_token_id": 3,
}


def forward(model, inputs):
    if model.config.is_encoder_decoder:
        inputs = {**inputs, "decoder_input_ids": inputs["input_ids"]}
    result = model(**inputs)[0]
    return result[:, 2:] if result.dim() == 3 else result  # the first two places may be padding


def generate(model, inputs, **options):
    """The scores of each step and the tokens, as one tensor."""
    steps = {"max_new_tokens": 5, "min_new_tokens": 5, "do_sample": False}
    result = model.generate(**inputs, **steps, **options, output_scores=True, return_dict_in_generate=True)
    return torch.cat([torch.stack(result.scores).float().clamp(min=-1e4).flatten(), result.sequences.flatten()])


def first_row(inputs):
    return {name: value[:1] for name, value in inputs.items()}


TRIALS = {
    "forward": forward,
    "padded batch": generate,
    "one prompt": lambda model, inputs: generate(model, first_row(inputs)),
    "beam search": lambda model, inputs: generate(model, first_row(inputs), num_beams=2),
}


def inputs_for(model):
    generator = torch.Generator().manual_seed(1)
    if model.main_input_name == "pixel_values":
        size = getattr(model.config, "image_size", 224)
        return {"pixel_values": torch.randn(1, 3, size, size, generator=generator)}
    mask = torch.tensor([[1] * 7, [0, 0] + [1] * 5])
    return {"input_ids": torch.randint(5, 100, (2, 7), generator=generator), "attention_mask": mask}


def load(folder):
    head = next(name for name in json.loads((folder / "config.json").read_text())["auto_map"] if name != "AutoConfig")
    model = getattr(transformers, head).from_pretrained(folder, trust_remote_code=True).eval()
    assert type(model).__module__.startswith("transformers_modules"), "the library's own class was loaded"
    return model


def record(folder):
    """Keep the result of each trial that the model passes through on this release."""
    expected, trials = {}, TRIALS if re.search("Causal|LMHead|Generation", type(load(folder)).__name__) else ["forward"]
    for name in trials:
        model = load(folder)
        try:
            with torch.no_grad():
                expected[name] = TRIALS[name](model, inputs_for(model)).contiguous()
        except (AttributeError, IndexError, RuntimeError, TypeError, ValueError):
            if name == "forward":
                raise
    save_file(expected, folder / "expected.tensors")


def copy_as_remote_code(cls, folder):
    file = Path(sys.modules[cls.__module__].__file__)
    pending = [file.stem]
    while pending:
        name = f"{pending.pop()}.py"
        text = re.sub(
            r"from \.{3,}(\w?)", lambda m: f"from transformers{m[1] and '.'}{m[1]}", (file.parent / name).read_text()
        )
        (folder / name).write_text(text.replace("from ..", "from transformers.models."))
        pending += [module for module in re.findall(r"from \.(\w+) ", text) if not (folder / f"{module}.py").exists()]
    return f"{file.stem}.{cls.__name__}"


def make_one(folder, head, model_type):
    name = HEADS[head][model_type]
    cls, config = (
        getattr(transformers, name if isinstance(name, str) else name[0]),
        transformers.CONFIG_MAPPING[model_type],
    )
    fields = [field for field, value in vars(config()).items() if type(value) is int]
    config = config(**{field: size for field in fields for names, size in SIZES.items() if re.fullmatch(names, field)})
    if config.is_encoder_decoder:
        config.decoder_start_token_id = 3
    with torch.device("meta"):
        assert cls(config).num_parameters() < 3e6, "too large"
    torch.manual_seed(0)
    model = cls(config)
    for parameter in model.parameters():
        parameter.data += torch.randn_like(parameter) / 10
    model.save_pretrained(folder)
    saved = json.loads((folder / "config.json").read_text())
    saved["auto_map"] = {
        "AutoConfig": copy_as_remote_code(type(config), folder),
        head: copy_as_remote_code(cls, folder),
    }
    (folder / "config.json").write_text(json.dumps(saved))
    record(folder)
    with torch.no_grad():
        original = forward(model.eval(), inputs_for(model))
    assert torch.allclose(original, load_file(folder / "expected.tensors")["forward"], atol=1e-5), "loads wrongly"
    return "made"


def check_one(folder):
    expected = load_file(folder / "expected.tensors")
    model, again = load(folder), Path(SCRATCH.name, "saved", folder.name)
    model.save_pretrained(again)
    for file in folder.glob("*.py"):  # some releases leave the code out where the library has a model of that type
        shutil.copy(file, again)
    for stage, name in [*((name, name) for name in TRIALS if name in expected), ("the saved copy", "forward")]:
        model = model if stage == "forward" else load(folder if stage == name else again)
        with torch.no_grad():
            got = TRIALS[name](model, inputs_for(model))
        if got.shape != expected[name].shape or not torch.allclose(got, expected[name], rtol=1e-4, atol=1e-4):
            return f"silently wrong in {stage}"
    return "right"


def in_a_fork(function, *args):
    def work():
        sys.stdout = sys.stderr = open(os.devnull, "w")  # noqa: SIM115
        sys.excepthook = lambda *_: None
        try:
            sender.send(function(*args))
        except Exception as error:  # noqa: BLE001  Whatever the model raises is the result.
            sender.send(f"crashed: {type(error).__name__}: {' '.join(str(error).split())[:200]}")

    receiver, sender = multiprocessing.Pipe(duplex=False)
    child = multiprocessing.get_context("fork").Process(target=work)
    child.start()
    answer = receiver.recv() if receiver.poll(120) else "crashed: no answer"
    child.kill()
    child.join()
    return answer


def make(root, *only):
    # Older releases demand flash_attn of any file that mentions it.
    loader = transformers.dynamic_module_utils
    imports_of = loader.get_imports
    loader.get_imports = lambda file: [name for name in imports_of(file) if name != "flash_attn"]
    heads = {model_type: head for head in reversed(HEADS) for model_type in HEADS[head]}
    for model_type in (each for each in heads if each in only or not only):
        folder = Path(root, re.sub(r"\W", "_", f"v{transformers.__version__}_{model_type}"))
        if (verdict := in_a_fork(make_one, folder, heads[model_type], model_type)) != "made":
            print(f"{model_type}: left out, {verdict}", flush=True)
            shutil.rmtree(folder, ignore_errors=True)


def check(*arguments):
    if "--stock" not in arguments:
        import loadguard

        loadguard.install(strict=True)
    torch.use_deterministic_algorithms(True)  # uninitialised memory is never right by luck
    verdicts = []
    for folder in (Path(argument) for argument in arguments if argument != "--stock"):
        verdicts.append(in_a_fork(check_one, folder))
        print(f"{folder.name}: {verdicts[-1]}", flush=True)
    wrong = sum("silently" in verdict for verdict in verdicts)
    print(f"{verdicts.count('right')} of {len(verdicts)} are right, {wrong} silently wrong")


if __name__ == "__main__":
    {"make": make, "check": check}[sys.argv[1]](*sys.argv[2:])
