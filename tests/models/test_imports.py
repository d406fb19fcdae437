"""The modules of graphdl.models import each other in one direction only."""

import ast
import graphlib

from support import ROOT


def imported_by(path):
    """The files of its relative imports, also those inside functions."""
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.ImportFrom) and node.level:
            source = path.parents[node.level - 1].joinpath(*(node.module or "").split("."))
            for name in node.names:
                candidates = source / f"{name.name}.py", source / name.name / "__init__.py", source / "__init__.py"
                yield next((file for file in candidates if file.exists()), source.with_suffix(".py"))


def test_there_is_no_import_cycle():
    imports = {path: set(imported_by(path)) for path in (ROOT / "models").rglob("*.py")}
    assert set(graphlib.TopologicalSorter(imports).static_order()) == imports.keys()
