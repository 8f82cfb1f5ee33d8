"""Patches on transformers."""
