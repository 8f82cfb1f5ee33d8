"""Which packages a file needs as soon as it is imported."""

from __future__ import annotations

import ast
from pathlib import Path


def imported_on_loading(file: str | Path) -> set[str]:
    modules = []
    pending: list[ast.AST] = [ast.parse(Path(file).read_bytes())]
    while pending:
        node = pending.pop()
        if isinstance(node, ast.Import):
            modules += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            modules.append(node.module or "")
        elif not isinstance(node, (ast.FunctionDef, ast.AsyncFunctionDef)):
            pending += ast.iter_child_nodes(node)
    return {module.partition(".")[0] for module in modules}
