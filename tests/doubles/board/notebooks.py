"""Running a shipped notebook on the stand-in board: `board.run(run_notebook, name, parameters)`."""

import os
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import matplotlib.pyplot as plt
import nbformat
import pandas as pd
from IPython.core.interactiveshell import InteractiveShell
from traitlets.config import Config

NOTEBOOKS = Path(__file__).parents[3] / "notebooks"


def code_cells(name: str, parameters: Mapping[str, Any], edits: Mapping[str, str]) -> list[str]:
    """Return a notebook's code, with a cell that sets its parameters, and with the edits made."""
    notebook = nbformat.read(NOTEBOOKS / f"{name}.ipynb", 4)
    first, *cells = [cell.source for cell in notebook.cells if cell.cell_type == "code"]
    for old, new in edits.items():
        assert any(old in cell for cell in cells), f"{name} no longer has {old!r}"
        cells = [cell.replace(old, new) for cell in cells]
    return [first, "\n".join(f"{key} = {value!r}" for key, value in parameters.items()), *cells]


def run_notebook(
    name: str, parameters: Mapping[str, Any], edits: Mapping[str, str] | None = None, folder: Path = NOTEBOOKS
) -> tuple[dict[str, pd.DataFrame], str]:
    """Run a notebook in `folder`. Returns its tables by name, and the text of what its cells show."""
    os.chdir(folder)
    main = sys.modules["__main__"]
    shell = InteractiveShell.instance(config=Config(HistoryManager={"enabled": False}))
    try:
        shown = []
        for cell in code_cells(name, parameters, edits or {}):
            result = shell.run_cell(cell)
            result.raise_error()
            shown.append(str(result.result))
            plt.close("all")
        tables = {key: value for key, value in shell.user_ns.items() if isinstance(value, pd.DataFrame)}
        return {key: table for key, table in tables.items() if not key.startswith("_")}, "\n".join(shown)
    finally:
        InteractiveShell.clear_instance()
        sys.modules["__main__"] = main
