"""Repairs: what happens to a model around a load, and at its first forward."""
