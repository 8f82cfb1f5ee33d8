"""A model holds exactly the tensors that were saved and that its constructor computes, or a LoadError names them.

PYTEST_DONT_REWRITE: `loadguard run -m pytest` imports this package before pytest can rewrite it.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from loadguard.installer import install, status, uninstall
from loadguard.refusal import allow
from loadguard.report import Finding, LoadError, Report

__all__ = [
    "Finding",
    "LoadError",
    "Report",
    "allow",
    "audit",
    "install",
    "materialize",
    "restore",
    "status",
    "uninstall",
]


def audit(model_or_pipeline: Any, *, deep: bool = False) -> Report:
    """Report what is wrong with a module or with every component of a pipeline. Changes nothing.

    `deep` also reads every value, and reports NaN and infinite weights.
    """
    from loadguard.checkpointing.audit import findings as checkpointing_findings
    from loadguard.core.loading.audit import components, tensor_findings

    report = Report()
    for component, model in components(model_or_pipeline).items():
        where = component or type(model).__name__
        report.findings += tensor_findings(model, where, deep=deep)
        report.findings += [finding._replace(where=where) for finding in checkpointing_findings(model)]
    return report


def restore(model: Any, build: Callable[[], Any] | None = None) -> Any:
    """Give `model` the buffers, tensor attributes and ties that its constructor makes, and return it.

    `build()` makes a twin of the model, for when its construction was not recorded. Raises `LoadError` if a tensor
    is still without a value afterwards.
    """
    from loadguard.core.loading.restore import restore

    restore(model, build)
    return model


def materialize(model: Any, device: Any, seed: int | None = None) -> Any:
    """Give every tensor of `model` that has no value its constructor's initialisation on `device`, and return it.

    The model must have been built on meta after `install()`, and may be sharded or partly loaded. The same `seed` gives
    the same model on any number of ranks. With none, it follows `torch.manual_seed`. The global generator does not
    move. Raises `LoadError` if the initialisation of a tensor is not known.
    """
    from loadguard.core.loading.materialize import materialize

    materialize(model, device, seed)
    return model


def __getattr__(name: str) -> Any:
    if name == "export":
        import importlib

        return importlib.import_module("loadguard.export")
    raise AttributeError(f"module 'loadguard' has no attribute {name!r}")
