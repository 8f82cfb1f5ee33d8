"""Patches for gradient checkpointing."""
