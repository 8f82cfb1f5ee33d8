"""Meta models that were pickled under loadguard 0.2.0 name this module."""

from loadguard.core.loading.forward_check import check_first_forward

__all__ = ["check_first_forward"]
