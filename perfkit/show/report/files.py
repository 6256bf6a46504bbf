"""Writing a report whole or not at all."""

import hashlib
import os
import re
from collections.abc import Iterable, Mapping
from pathlib import Path

from perfkit.errors import ContractError
from perfkit.files import expanded, replace_file

_FORMAT = re.compile(rb'"format":\s*"(perfkit-\w+)"')


def stored_format(path: Path) -> str:
    """Which of perfkit's own formats a file has, if any."""
    if not path.is_file():
        return ""
    with path.open("rb") as file:
        # Any line may be the first whole one, but a profile of a gigabyte need not be read to the end.
        start = file.read(2**20).lstrip(b"\xef\xbb\xbf \t\r\n\0")
    found = _FORMAT.search(start) if start.startswith(b"{") else None
    return found[1].decode() if found else ""


def require_writable(path: Path, sources: Iterable[object]) -> None:
    if path.suffix.lower() not in (".html", ".md") or path.is_dir():
        raise ContractError("report", "path", str(path), "expected a file name that ends in .html or .md")
    given = [expanded(source) for source in sources if isinstance(source, str | os.PathLike)]
    if stored_format(path) or (path.exists() and any(own.exists() and own.samefile(path) for own in given)):
        raise ContractError("report", "path", str(path), "expected another file, since this holds results")


def folder_of(path: Path) -> Path:
    return path.with_name(f"{path.stem}_files")


def attachment_name(name: str, content: bytes) -> str:
    """Named by content, a new file never replaces one that the old report still links to."""
    return f"{hashlib.sha256(content).hexdigest()[:8]}-{name}"


def save(path: Path, page: str, attachments: Mapping[str, bytes]) -> None:
    folder, added = folder_of(path), []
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
            reason = f"expected a place to write: {error.strerror or error}"
            raise ContractError("report", "path", str(path), reason) from error
        raise
    # Only an earlier report's files go, and only if nobody has edited them.
    for file in folder.glob("????????-*") if path.suffix.lower() == ".md" else ():
        is_stale = file.name not in attachments and file.is_file()
        if is_stale and file.name == attachment_name(file.name.partition("-")[2], file.read_bytes()):
            file.unlink()


def _write(path: Path, content: bytes) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    replace_file(path, content)
