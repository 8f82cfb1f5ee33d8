"""Time check_onnx against the least that any check must do: open the file, and run each side once.

python benchmarks/check_onnx.py
"""

import statistics
import tempfile
import time
import warnings
from pathlib import Path

import onnxruntime
import torch
from transformers import CLIPTextConfig, CLIPTextModel

from loadguard.export import check_onnx

ROUNDS = 5
TINY = {"vocab_size": 99, "hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4}
CASES = [("tiny", TINY, (2, 7)), ("ViT-B/32 text", {}, (2, 7)), ("ViT-B/32 text", {}, (8, 77))]


def compare_once(model, path, inputs):
    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    session.run(None, {name: tensor.numpy() for name, tensor in inputs.items()})
    with torch.no_grad():
        model(**inputs)


def seconds(function, *args):
    start = time.perf_counter()
    function(*args)
    return time.perf_counter() - start


def measure(config, shape, path):
    model = CLIPTextModel(CLIPTextConfig(**config, bos_token_id=0, eos_token_id=2)).eval()
    inputs = {"input_ids": torch.randint(99, shape), "attention_mask": torch.ones(shape, dtype=torch.long)}
    axes = {name: {0: "batch", 1: "length"} for name in inputs}
    torch.onnx.export(model, tuple(inputs.values()), path, input_names=list(inputs), dynamic_axes=axes, dynamo=False)
    report = check_onnx(model, path, inputs)
    if not report.ok:
        raise SystemExit(str(report))
    rounds = [[seconds(each, model, path, inputs) for each in (compare_once, check_onnx)] for _ in range(ROUNDS)]
    return len(report.errors), statistics.median(full / once for once, full in rounds)


def main():
    warnings.simplefilter("ignore")
    torch.manual_seed(0)
    print("| Model | Example | Inputs compared | Time, against one comparison |\n|---|---|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        for name, config, shape in CASES:
            compared, ratio = measure(config, shape, str(Path(folder, "model.onnx")))
            print(f"| {name} | {shape} | {compared} | {ratio:.1f}x |")


if __name__ == "__main__":
    main()
