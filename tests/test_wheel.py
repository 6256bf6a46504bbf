"""perfkit as a user installs it: from a wheel and from a git URL, outside the checkout."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PIP = [sys.executable, "-m", "pip", "--quiet"]


def files_in(folder):
    return {
        path.relative_to(folder) for path in folder.rglob("*") if path.is_file() and path.suffix != ".pyc"
    }


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """The working tree as a new repository, so that building leaves nothing in the checkout."""
    copy = tmp_path_factory.mktemp("repository")
    for name in ("perfkit", "notebooks", "data"):
        shutil.copytree(ROOT / name, copy / name, symlinks=True)
    for name in ("pyproject.toml", "README.md", ".gitignore"):
        shutil.copy(ROOT / name, copy)
    identity = ["-c", "user.name=test", "-c", "user.email=test@example.com", "-c", "commit.gpgsign=false"]
    for command in (["init", "-q"], ["add", "."], [*identity, "commit", "-qm", "Copy"], ["clean", "-qfdX"]):
        subprocess.run(["git", *command], cwd=copy, check=True)
    return copy


@pytest.mark.parametrize("source", ["git", "wheel"])
def test_the_installed_suite_runs(repository, source, tmp_path):
    requirement, site = f"git+file://{repository}", tmp_path / "site"
    if source == "wheel":
        subprocess.run([*PIP, "wheel", "--no-deps", "--wheel-dir", tmp_path, requirement], check=True)
        (requirement,) = tmp_path.glob("perfkit-*.whl")
    subprocess.run([*PIP, "install", "--no-deps", "--target", site, requirement], check=True)
    linked = {
        Path("suite", name, path) for name in ("notebooks", "data") for path in files_in(repository / name)
    }
    assert files_in(site / "perfkit") == files_in(repository / "perfkit") | linked

    def perfkit(*arguments):
        env = os.environ | {"PYTHONPATH": str(site)}
        subprocess.run([sys.executable, site / "bin/perfkit", *arguments], cwd=tmp_path, env=env, check=True)

    perfkit("init", "work")
    assert {Path("suite", path) for path in files_in(tmp_path / "work")} == linked
    if source == "wheel":
        # `make report` runs the others, with the same command.
        for notebook in tmp_path.glob("work/notebooks/0[!04]_*"):
            notebook.unlink()
        perfkit("notebooks", "work")
        assert (tmp_path / "work/reports/index.html").read_text().count("<a href") == 2
