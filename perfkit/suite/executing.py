"""Executing notebooks to HTML, with an index page."""

import os
import re
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import jinja2
import nbformat
import papermill
from nbconvert import HTMLExporter
from traitlets.config import Config

from perfkit.errors import ContractError


class Page(NamedTuple):
    name: str
    title: str
    failure: str


def execute_suite(folder: Path, output: Path, parameters: dict[str, str]) -> Iterator[Page]:
    """Run each notebook of `folder` or its `notebooks/`. One that fails is written, and the rest go on."""
    paths = sorted(folder.glob("notebooks/*.ipynb")) or sorted(folder.glob("*.ipynb"))
    if not paths:
        reason = "expected a folder with notebooks; `perfkit init` copies perfkit's own"
        raise ContractError("notebooks", "folder", str(folder), reason)
    if output.resolve() == paths[0].parent.resolve():
        reason = "expected another folder than the notebooks' own, which it would overwrite"
        raise ContractError("notebooks", "output", str(output), reason)
    output.mkdir(parents=True, exist_ok=True)
    # The notebooks must run in this environment, even if the user has a kernel called python3 elsewhere.
    os.environ.update(JUPYTER_PREFER_ENV_PATH="1", TQDM_DISABLE="1")
    pages = []
    for path in paths:
        pages.append(_execute(path, output / path.name, parameters))
        _write_index(output, pages, parameters)
        yield pages[-1]


def _execute(path: Path, executed: Path, parameters: dict[str, str]) -> Page:
    try:
        declared = papermill.inspect_notebook(str(path))
    except (ValueError, KeyError, AttributeError, nbformat.ValidationError) as error:
        raise ContractError("notebooks", "folder", path.name, f"expected a notebook: {error}") from error
    own, failure = {name: value for name, value in parameters.items() if name in declared}, ""
    try:
        # Private sockets in place of ports, which others on a shared server could read. Their path is short.
        with tempfile.TemporaryDirectory(dir="/tmp") as sockets:
            config = Config(KernelManager={"transport": "ipc", "ip": f"{sockets}/kernel"})
            papermill.execute_notebook(
                path, executed, own, cwd=path.parent, progress_bar=False, config=config, kernel_name="python3"
            )
    except papermill.PapermillExecutionError as error:
        failure = f"{error.ename}: {error.evalue}"
    except RuntimeError as error:
        failure = str(error)
    notebook = nbformat.read(executed, 4)
    page, _ = HTMLExporter().from_notebook_node(notebook, {"metadata": {"name": path.stem}})
    executed.with_suffix(".html").write_text(re.sub(r'(href="[\w-]+)\.ipynb"', r'\1.html"', page), "utf-8")
    prose = "\n".join(cell.source for cell in notebook.cells if cell.cell_type == "markdown")
    return Page(path.stem, next(iter(re.findall(r"^# (.+)", prose, re.MULTILINE)), path.stem), failure)


def _write_index(output: Path, pages: list[Page], parameters: dict[str, str]) -> None:
    template = jinja2.Template(Path(__file__).with_name("index.html.j2").read_text("utf-8"), autoescape=True)
    (output / "index.html").write_text(template.render(pages=pages, parameters=parameters), "utf-8")
