"""Executing notebooks one after another, and masking private names in what they show."""

import os
import re
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import nbformat
import papermill
from traitlets.config import Config

from perfkit.errors import ContractError
from perfkit.files import expanded
from perfkit.privacy import fully_masked
from perfkit.suite.pages import Page, write_index, write_page

_BINARY_OUTPUTS = ("image/png", "image/jpeg", "image/gif", "application/pdf", "buffers")
# In HTML: a run of text between two brackets, or else the data of an embedded file.
_HTML_PIECE = re.compile(r"base64,[\w+/=]*|(?P<text>(?:(?!base64,)[^<>])+)")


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
    pages = [Page(path.stem, path.stem) for path in paths]
    write_index(output, pages, _masked_json(parameters))
    for number, path in enumerate(paths):
        try:
            notebook, failure = _execute(path, parameters)
            nbformat.write(notebook, output / path.name)
            pages[number] = write_page(notebook, path, output, fully_masked(failure))
        except Exception as error:
            # The file is not a valid notebook, for example. The other notebooks still get their pages.
            failure = fully_masked(f"{type(error).__name__}: {error}")
            pages[number] = Page(path.stem, path.stem, failure=failure)
        write_index(output, pages, _masked_json(parameters))
        yield pages[number]


def _execute(path: Path, parameters: dict[str, str]) -> tuple[nbformat.NotebookNode, str]:
    """Return the executed and masked notebook, and the error that stopped it, if any."""
    declared = papermill.inspect_notebook(str(path))
    used = {name: value for name, value in parameters.items() if name in declared}
    failure = ""
    with tempfile.TemporaryDirectory(dir="/tmp") as private:
        # Use sockets, since others on a shared server could read a port. A socket's path must be short.
        config = Config(KernelManager={"transport": "ipc", "ip": f"{private}/kernel"})
        draft = Path(private, path.name)
        try:
            papermill.execute_notebook(
                path,
                draft,
                used,
                cwd=path.parent,
                progress_bar=False,
                config=config,
                kernel_name="python3",
                language="python",
                # Saving while a cell runs would take a core from its measurement.
                autosave_cell_every=0,
                store_widget_state=False,
            )
        except papermill.PapermillExecutionError as error:
            failure = f"{error.ename}: {error.evalue}"
        except RuntimeError as error:
            failure = str(error)
        return nbformat.from_dict(_masked_json(nbformat.read(draft, 4))), failure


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
