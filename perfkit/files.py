"""Paths that users give, and writing a file whole or not at all."""

import os
import shutil
import tempfile
from pathlib import Path

from perfkit.errors import ContractError, Refused

ARCHIVE_SUFFIXES = (".zip", ".tar", ".gz", ".tgz", ".bz2", ".tbz2", ".xz", ".txz", ".zst", ".7z", ".rar")


def expanded(path: str | os.PathLike[str]) -> Path:
    """Return the path with `~` expanded. An unknown `~user` stays, where `Path.expanduser` would raise."""
    return Path(os.path.expanduser(path))  # noqa: PTH111


def with_home(word: str) -> str:
    """Expand a leading `~/`, as a shell does. Other text need not be a path, and stays as it is."""
    return str(expanded(word)) if word.startswith("~/") else word


def cache_folder() -> Path:
    """Return the user's cache folder. It may not exist, and may be read-only."""
    return expanded(os.environ.get("XDG_CACHE_HOME") or "~/.cache")


def checked_path(path: object, op: str, argument: str) -> Path:
    """Return the absolute path of a file, which need not exist yet. Raises for a folder or an archive."""
    if not isinstance(path, str | os.PathLike):
        raise ContractError(op, argument, path, "expected the path of a file")
    absolute = expanded(path).absolute()
    if absolute.exists() and not absolute.is_file():
        raise ContractError(op, argument, str(path), "expected a file, and this is a folder or a device")
    if absolute.suffix.lower() in ARCHIVE_SUFFIXES and absolute.exists():
        with absolute.open("rb") as file:
            # perfkit writes its JSON files under any name that it is given.
            if file.read(1) != b"{":
                raise Refused(op, f"{path} is an archive. Unpack it first, and pass what is inside")
    return absolute


def replace_file(path: Path, content: bytes) -> None:
    """Write a file. An existing one stays whole on failure, and keeps its permissions and links to it."""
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
