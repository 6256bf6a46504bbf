"""Notebooks are examples for users, so they use only public names."""

import ast
from pathlib import Path

import nbformat
import pytest
from IPython.core.inputtransformer2 import TransformerManager

import perfkit as pk

NOTEBOOKS = sorted((Path(__file__).parents[2] / "notebooks").glob("*.ipynb"))


@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.name)
def test_a_notebook_imports_nothing_from_a_submodule(path):
    imported = set()
    for cell in nbformat.read(path, 4).cells:
        source = TransformerManager().transform_cell(cell.source) if cell.cell_type == "code" else ""
        for node in ast.walk(ast.parse(source)):
            if isinstance(node, ast.Import):
                imported |= {alias.name for alias in node.names}
            elif isinstance(node, ast.ImportFrom):
                imported |= {f"{node.module}.{alias.name}" for alias in node.names}
    assert "perfkit" in imported
    assert {name for name in imported if name.startswith("perfkit.")} <= {
        f"perfkit.{name}" for name in pk.__all__
    }
