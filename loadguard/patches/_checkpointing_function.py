"""Checkpointed layers that were pickled under loadguard 0.2.0 name this module."""

from loadguard.checkpointing.default_function import checkpoint_without_cache

__all__ = ["checkpoint_without_cache"]
