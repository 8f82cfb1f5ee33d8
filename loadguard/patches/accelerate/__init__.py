"""Patches on accelerate."""
