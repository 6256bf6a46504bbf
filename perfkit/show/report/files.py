"""Write a report's files, all of them or none."""

import hashlib
import os
import re
from collections.abc import Iterable, Mapping
from pathlib import Path

from perfkit.errors import ContractError, Refused
from perfkit.files import expanded, replace_file

_FORMAT = re.compile(rb'"format":\s*"(perfkit-\w+)"')


def stored_format(path: Path) -> str:
    """Return which of perfkit's formats a file has, or "" if it has none."""
    if not path.is_file():
        return ""
    with path.open("rb") as file:
        # A store's first lines may be damaged. A profile may have a gigabyte, so only its start is read.
        start = file.read(2**20).lstrip(b"\xef\xbb\xbf \t\r\n\0")
    match = _FORMAT.search(start) if start.startswith(b"{") else None
    return match[1].decode() if match else ""


def require_writable(path: Path, sources: Iterable[object]) -> None:
    if path.suffix.lower() not in (".html", ".md") or path.is_dir():
        raise ContractError("report", "path", str(path), "expected a file name that ends in .html or .md")
    given = [expanded(source) for source in sources if isinstance(source, str | os.PathLike)]
    if stored_format(path) or (
        path.exists() and any(source.exists() and source.samefile(path) for source in given)
    ):
        raise ContractError("report", "path", str(path), "expected another file, since this holds results")


def folder_of(path: Path) -> Path:
    return path.with_name(f"{path.stem}_files")


def attachment_name(name: str, content: bytes) -> str:
    """Return a name with the content's hash, so that no file of the old report is replaced."""
    return f"{hashlib.sha256(content).hexdigest()[:8]}-{name}"


def save(path: Path, page: str, attachments: Mapping[str, bytes]) -> None:
    folder = folder_of(path)
    added = []
    try:
        for name, content in attachments.items():
            if not (folder / name).exists():
                _write(folder / name, content)
                added.append(folder / name)
        _write(path, page.encode())
    except BaseException as error:
        for file in added:
            file.unlink()
        if isinstance(error, OSError):
            raise Refused("report", f"{path} could not be written: {error.strerror or error}") from error
        raise
    if path.suffix.lower() != ".md":
        return
    # Remove an earlier report's files, unless somebody has edited them.
    for file in folder.glob("????????-*"):
        is_stale = file.name not in attachments and file.is_file()
        if is_stale and file.name == attachment_name(file.name.partition("-")[2], file.read_bytes()):
            file.unlink()


def _write(path: Path, content: bytes) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    replace_file(path, content)
