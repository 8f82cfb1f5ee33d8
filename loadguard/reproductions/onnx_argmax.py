"""Export a tiny open_clip model, and read the type that its ArgMax gets."""

from __future__ import annotations

import inspect
from pathlib import Path

from loadguard.reproductions import Wrong


def argmax_input_types(path: Path) -> list[str]:
    import onnx

    graph = onnx.shape_inference.infer_shapes(onnx.load(path)).graph
    types = {value.name: value.type.tensor_type.elem_type for value in (*graph.input, *graph.value_info)}
    return [onnx.TensorProto.DataType.Name(types[node.input[0]]) for node in graph.node if node.op_type == "ArgMax"]


def reproduce(folder: Path) -> None:
    import onnx  # noqa: F401  (the exporter would report its absence as a failure of its own)
    import torch
    from open_clip.transformer import TextTransformer

    with torch.random.fork_rng(devices=[]):
        encoder = TextTransformer(context_length=4, vocab_size=8, width=8, heads=2, layers=1, output_dim=4)
    path = folder / "text.onnx"
    tracing = {"dynamo": False} if "dynamo" in inspect.signature(torch.onnx.export).parameters else {}
    with torch.enable_grad():  # without it torch picks a fused attention kernel, which it cannot export
        torch.onnx.export(encoder, (torch.tensor([[1, 2, 7, 0]]),), str(path), **tracing)
    if "INT64" in argmax_input_types(path):
        raise Wrong("the exported file holds an int64 ArgMax, which onnxruntime before 1.20 cannot run")
