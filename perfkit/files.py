"""Paths that users give, and writing a file whole or not at all."""

import os
import shutil
import tempfile
from pathlib import Path


def expanded(path: str | os.PathLike[str]) -> Path:
    """`Path.expanduser` raises for an unknown user. This leaves such a name as it is, as a shell does."""
    return Path(os.path.expanduser(path))  # noqa: PTH111


def replace_file(path: Path, content: bytes) -> None:
    """A file that is already there survives a failure, and keeps its permissions and the links to it."""
    path = path.resolve()
    with tempfile.TemporaryDirectory(dir=path.parent) as folder:
        draft = Path(folder, path.name)
        with draft.open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        if path.exists():
            shutil.copymode(path, draft)
        draft.replace(path)
