"""Checks of an exported model against the torch model that it came from."""

from loadguard.export.onnx_check import check_onnx
from loadguard.export.verdict import OnnxReport

__all__ = ["OnnxReport", "check_onnx"]
