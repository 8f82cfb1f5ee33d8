import importlib
import sys
import textwrap
import uuid

import pytest


@pytest.fixture
def imported(tmp_path, monkeypatch):
    """Import source text as a module of its own, as an installed file would be."""
    monkeypatch.syspath_prepend(tmp_path)
    names = []

    def run(source, name=None):
        names.append(name or f"custom_{uuid.uuid4().hex}")
        (tmp_path / f"{names[-1]}.py").write_text(textwrap.dedent(source))
        importlib.invalidate_caches()
        return importlib.import_module(names[-1])

    yield run
    for name in names:
        sys.modules.pop(name, None)
