"""Adapters load whole or not at all, through peft, transformers and diffusers."""
