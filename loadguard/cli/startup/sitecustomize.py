"""Guards a Python process that a guarded program started. Its folder is on that process's PYTHONPATH.

Any interpreter may run this, so it uses no recent syntax.
"""

import os
import sys


def _run_the_hidden_sitecustomize():
    # type: () -> None
    folder = os.path.dirname(os.path.abspath(__file__))
    sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != folder]
    this = sys.modules.pop("sitecustomize")
    try:
        __import__("sitecustomize")
    except ImportError as error:
        if getattr(error, "name", "sitecustomize") != "sitecustomize":
            raise
    finally:
        sys.modules.setdefault("sitecustomize", this)  # the import that is under way looks for it


def _guard():
    # type: () -> None
    if sys.version_info < (3, 10):  # noqa: UP036
        return
    try:
        from loadguard.cli.children import guard_as_child
    except ImportError:  # another environment
        return
    guard_as_child()


try:
    _run_the_hidden_sitecustomize()  # first, because it may be what puts loadguard on the path
finally:
    _guard()
