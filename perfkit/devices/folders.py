"""Output folders that Ascend's profilers accept."""

import os
import re
import shutil
import stat
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from perfkit.errors import ContractError
from perfkit.files import cache_folder, expanded

_PLAIN_PATH = r"[\w./~-]{1,150}"


@contextmanager
def capture_folder(keep: str | os.PathLike[str] | None = None) -> Iterator[Path]:
    """A new private folder. Afterwards, even on failure, its contents move to a new folder inside `keep`."""
    destination = None if keep is None else expanded(keep)
    if destination:
        try:
            destination.mkdir(0o750, parents=True, exist_ok=True)
        except OSError as error:
            raise ContractError(
                "profile", "keep", str(keep), f"expected a folder to write in: {error}"
            ) from error
    folder = Path(tempfile.mkdtemp(prefix="perfkit_", dir=_parent()))
    try:
        yield folder
    finally:
        if destination and any(folder.iterdir()):
            shutil.move(folder, destination)
        else:
            shutil.rmtree(folder)


def is_accepted(folder: Path) -> bool:
    """msprof wants plain characters, no link, and no parent that others may write. That rules out /tmp."""
    return (
        bool(re.fullmatch(_PLAIN_PATH, str(folder), re.ASCII))
        and os.access(folder, os.W_OK)
        and not any(part.stat().st_mode & (stat.S_IWGRP | stat.S_IWOTH) for part in (folder, *folder.parents))
    )


def _parent() -> Path:
    places = cache_folder(), expanded("~"), Path.cwd(), os.environ.get("XDG_RUNTIME_DIR")
    candidates = [Path(place).resolve() for place in places if place and os.access(f"{place}/.", os.W_OK)]
    # Recent releases only need to write, so where no folder is ideal it is worth trying.
    return next(filter(is_accepted, candidates), Path(tempfile.gettempdir()).resolve())
