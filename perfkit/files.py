"""Paths that users give, and writing a file whole or not at all."""

import os
import shutil
import tempfile
from pathlib import Path

from perfkit.errors import ContractError


def expanded(path: str | os.PathLike[str]) -> Path:
    """`Path.expanduser` raises for an unknown user. This leaves such a name as it is, as a shell does."""
    return Path(os.path.expanduser(path))  # noqa: PTH111


def cache_folder() -> Path:
    """The user's cache folder. It may not exist, and may be read-only."""
    return expanded(os.environ.get("XDG_CACHE_HOME") or "~/.cache")


def checked_path(path: object, op: str, argument: str) -> Path:
    """Of a file, which need not exist yet."""
    if not isinstance(path, str | os.PathLike):
        raise ContractError(op, argument, path, "expected the path of a file")
    whole = expanded(path).absolute()
    if whole.exists() and not whole.is_file():
        raise ContractError(op, argument, str(path), "expected a file, and this is a folder or a device")
    return whole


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
