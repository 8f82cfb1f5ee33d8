"""Patches for exports to ONNX and Core ML."""
