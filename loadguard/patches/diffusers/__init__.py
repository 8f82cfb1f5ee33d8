"""Patches on diffusers."""
