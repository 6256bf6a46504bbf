"""The package, the docs and the committed notebooks."""

import ast
import re
import subprocess
import sys
from pathlib import Path

import nbformat
import papermill
import pytest

import perfkit as pk
from tests.doubles.board.notebooks import code_cells

ROOT = Path(__file__).parents[1]
PAGES = [page for page in [ROOT / "README.md", *ROOT.glob("docs/*.md")] if "```python" in page.read_text()]


def test_importing_perfkit_does_not_import_torch():
    code = "import sys, perfkit; perfkit.ContractError; print('torch' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True, cwd=ROOT).strip() == "False"


def test_every_public_name_loads():
    assert all(getattr(pk, name) for name in pk.__all__)
    assert not hasattr(pk, "no_such_name")


def test_editors_see_the_same_public_names():
    tree = ast.parse((ROOT / "perfkit/__init__.py").read_text())
    (block,) = (node for node in tree.body if isinstance(node, ast.If))
    imported = {}
    exec(ast.unparse(block.body), imported)
    del imported["__builtins__"]
    assert imported == {name: getattr(pk, name) for name in pk.__all__}


def test_the_api_page_lists_every_public_name():
    rows = re.findall(r"^\| (`.*?) \|", (ROOT / "docs/api.md").read_text(), re.MULTILINE)
    assert sorted(re.findall(r"`(\w+)`", " ".join(rows))) == sorted(pk.__all__)


def test_every_name_that_the_docs_and_messages_use_exists():
    texts = [
        path.read_text()
        for pattern in ("*.md", "docs/*.md", "perfkit/**/*.py")
        for path in ROOT.glob(pattern)
    ]
    assert set(re.findall(r"\bpk\.(\w+)", " ".join(texts))) <= set(pk.__all__)


def test_links_between_pages_resolve():
    for page in [ROOT / "README.md", *ROOT.glob("docs/*.md")]:
        for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            path = page.parent / target if target else page
            assert path.exists(), (page.name, target)
            headings = re.findall(r"^#+ (.+)", path.read_text(), re.MULTILINE) if anchor else [""]
            assert anchor in {re.sub(r"[^\w -]", "", text).lower().replace(" ", "-") for text in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_examples_run(page, monkeypatch, tmp_path):
    (tmp_path / "data").symlink_to(ROOT / "data")
    monkeypatch.chdir(tmp_path)
    names = {}
    for example in re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL):
        exec(example, names)
    if "results" in names:
        assert set(names["results"]["status"]) == {"ok"}, set(names["results"]["reason"])


@pytest.mark.parametrize("path", sorted(ROOT.glob("notebooks/*.ipynb")), ids=lambda path: path.name)
def test_notebooks_are_committed_executed_and_small(path):
    cells = [cell for cell in nbformat.read(path, 4).cells if cell.cell_type == "code"]
    assert [cell.execution_count for cell in cells] == list(range(1, len(cells) + 1))
    assert not [
        output for cell in cells for output in cell.outputs if output.output_type in ("error", "stream")
    ]
    assert cells[0].metadata.tags == ["parameters"]
    assert path.stat().st_size < 1e6


@pytest.mark.parametrize("folder", ["torch-910b-cann83-llm", "op-910b-mix-gemv", "dsa-910c-rows", "."])
def test_the_profile_notebook_runs_on_real_captures(shared, folder, tmp_path):
    parameters = {
        "path": str(shared / "profiles" / folder),
        "baseline": str(shared / "profiles/torch-910b-level1-cnn"),
    }
    executed = papermill.execute_notebook(
        ROOT / "notebooks/03_read_a_profile.ipynb", tmp_path / "out.ipynb", parameters, progress_bar=False
    )
    (answer,) = (cell for cell in executed.cells if "answer" in cell.metadata.tags)
    assert "Against the baseline" in str(answer.outputs)
    shown = str([cell.get("outputs") for cell in executed.cells])
    assert "Evidence" in shown
    assert "synthetic" not in shown


def test_the_profile_notebook_does_not_ignore_a_baseline_without_a_path():
    names = {}
    with pytest.raises(pk.ContractError, match="expected a capture to compare with baseline"):
        for cell in code_cells("03_read_a_profile", {"baseline": "earlier"}, {}):
            exec(cell, names)
