"""Patches for training a model that was loaded or built on meta."""
