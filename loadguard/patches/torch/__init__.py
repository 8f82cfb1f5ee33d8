"""Patches on torch."""
