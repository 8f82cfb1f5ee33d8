"""Gradient checkpointing in transformers and diffusers: what a flag does, and whether it works."""
