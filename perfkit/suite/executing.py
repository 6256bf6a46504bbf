"""Executing notebooks to HTML, with an index page."""

import os
import re
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import jinja2
import nbformat
import papermill
from nbconvert import HTMLExporter
from traitlets.config import Config

from perfkit.errors import ContractError, Refused
from perfkit.files import expanded
from perfkit.privacy import fully_masked

_BINARY_OUTPUTS = ("image/png", "image/jpeg", "image/gif", "application/pdf", "buffers")
# In HTML: a run of text between two brackets, or else the data of an embedded file.
_HTML_PIECE = re.compile(r"base64,[\w+/=]*|(?P<text>(?:(?!base64,)[^<>])+)")


class Page(NamedTuple):
    name: str
    title: str
    failure: str


def execute_suite(folder: Path, output: Path, parameters: dict[str, str]) -> Iterator[Page]:
    """Run each notebook of `folder` or its `notebooks/`. After a failure, write it and run the rest."""
    folder, output = expanded(folder), expanded(output)
    paths = sorted(folder.glob("notebooks/*.ipynb")) or sorted(folder.glob("*.ipynb"))
    if not paths:
        reason = "expected a folder with notebooks; `perfkit init` copies perfkit's notebooks"
        raise ContractError("notebooks", "folder", str(folder), reason)
    if output.resolve() == paths[0].parent.resolve():
        reason = "expected a folder other than the notebooks' folder, where it would overwrite them"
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
        raise Refused("notebooks", f"{path} is not a valid notebook: {error}") from error
    used = {name: value for name, value in parameters.items() if name in declared}
    failure = ""
    with tempfile.TemporaryDirectory(dir="/tmp") as private:
        # Use sockets, since others on a shared server could read a port. A socket's path must be short.
        config = Config(KernelManager={"transport": "ipc", "ip": f"{private}/kernel"})
        draft = Path(private, path.name)
        try:
            papermill.execute_notebook(
                path, draft, used, cwd=path.parent, progress_bar=False, config=config, kernel_name="python3"
            )
        except papermill.PapermillExecutionError as error:
            failure = f"{error.ename}: {error.evalue}"
        except RuntimeError as error:
            failure = str(error)
        notebook = nbformat.from_dict(_masked_json(nbformat.read(draft, 4)))
    nbformat.write(notebook, executed)
    page, _ = HTMLExporter().from_notebook_node(notebook, {"metadata": {"name": path.stem}})
    executed.with_suffix(".html").write_text(re.sub(r'(href="[\w-]+)\.ipynb"', r'\1.html"', page), "utf-8")
    prose = "\n".join(cell.source for cell in notebook.cells if cell.cell_type == "markdown")
    heading = re.search(r"^# (.+)", prose, re.MULTILINE)
    return Page(path.stem, heading[1] if heading else path.stem, failure)


def _masked_json(value: Any) -> Any:
    """Mask every text in a notebook: its code, outputs and metadata."""
    if isinstance(value, dict):
        return {key: item if key in _BINARY_OUTPUTS else _masked_json(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_masked_json(item) for item in value]
    if not isinstance(value, str):
        return value
    is_html = re.search(r"</\w+>|base64,", value)
    return _HTML_PIECE.sub(_masked_html, value) if is_html else fully_masked(value)


def _masked_html(piece: re.Match[str]) -> str:
    if not piece["text"]:
        return piece[0]
    # A browser would take `<user>` for a tag, and hide it.
    return fully_masked(piece["text"]).replace("<", "&lt;").replace(">", "&gt;")


def _write_index(output: Path, pages: list[Page], parameters: dict[str, str]) -> None:
    template = jinja2.Template(Path(__file__).with_name("index.html.j2").read_text("utf-8"), autoescape=True)
    pages = [page._replace(failure=fully_masked(page.failure)) for page in pages]
    index = template.render(pages=pages, parameters=_masked_json(parameters))
    (output / "index.html").write_text(index, "utf-8")
