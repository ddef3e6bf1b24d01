import ast
from functools import cache
from pathlib import Path
from types import SimpleNamespace

import jupytext
import pytest


@pytest.fixture(scope="session")
def load_definitions():
    """Execute only a chapter's imports and its cells tagged "definitions"."""

    @cache
    def load(name):
        path, statements = Path(__file__).parents[2] / "notebooks" / f"{name}.py", []
        for cell in jupytext.read(path).cells:
            if cell.cell_type == "code":
                is_tagged = "definitions" in cell.metadata.get("tags", [])
                statements += [
                    statement
                    for statement in ast.parse(cell.source).body
                    if is_tagged or isinstance(statement, ast.Import | ast.ImportFrom)
                ]
        namespace = {}
        exec(compile(ast.Module(statements, []), path.name, "exec"), namespace)
        return SimpleNamespace(**namespace)

    return load
