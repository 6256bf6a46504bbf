import importlib
import subprocess
import sys

import pytest

from perfkit.snapshot import origins


@pytest.fixture
def project(tmp_path, monkeypatch):
    """Writes modules, and then imports them in order."""

    def write(**sources):
        for name, source in sources.items():
            file = tmp_path / f"{name.replace('__', '/')}.py"
            file.parent.mkdir(exist_ok=True)
            file.write_text(source)
        importlib.invalidate_caches()
        return [importlib.import_module(name.replace("__", ".")) for name in sources]

    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    yield write
    for name, module in list(sys.modules.items()):
        if str(tmp_path) in origins.file_of(module) or name == "ours":
            del sys.modules[name]


@pytest.fixture
def build(tmp_path):
    """Compiles C source to a library, and returns its path."""

    def compiled(source, name="libk.so", *options):
        command = ["gcc", "-shared", "-fPIC", "-O1", *options, "-xc", "-", "-o", tmp_path / name]
        subprocess.run(command, input=source, text=True, check=True)
        return str(tmp_path / name)

    return compiled
