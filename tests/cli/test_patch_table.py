from pathlib import Path

from loadguard.catalogue import PATCHES
from loadguard.cli import patch_table

PAGE = Path(__file__).parents[2] / "docs" / "patches.md"


def test_the_docs_match_the_catalogue():
    assert PAGE.read_text() == patch_table.page(), "run: python -m loadguard.cli.patch_table > docs/patches.md"


def test_a_fault_stays_text_in_its_cell(monkeypatch):
    patch = next(iter(PATCHES.values()))
    monkeypatch.setitem(PATCHES, patch.id, patch._replace(fault="__init__ or `__call__` gets a|b"))
    assert f"| `{patch.id}` | \\_\\_init\\_\\_ or `__call__` gets a\\|b |" in patch_table.page()
