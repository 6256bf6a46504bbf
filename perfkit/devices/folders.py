"""Output folders that Ascend's profilers accept."""

import os
import re
import shutil
import stat
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from perfkit.errors import Refused
from perfkit.files import cache_folder, expanded

_PLAIN_PATH = r"[\w./~-]{1,150}"


@contextmanager
def capture_folder(keep: str | os.PathLike[str] | None = None) -> Iterator[Path]:
    """Yield a new private folder. Afterwards, even on failure, move it into `keep` or delete it."""
    destination = None if keep is None else expanded(keep)
    if destination:
        try:
            destination.mkdir(0o750, parents=True, exist_ok=True)
        except OSError as error:
            raise Refused("profile", f"the folder keep={str(keep)!r} cannot be created: {error}") from error
    folder = Path(tempfile.mkdtemp(prefix="perfkit_", dir=_parent()))
    try:
        yield folder
    finally:
        if destination and any(folder.iterdir()):
            shutil.move(folder, destination)
        else:
            shutil.rmtree(folder)


def is_accepted(folder: Path) -> bool:
    """Return whether msprof accepts a folder.

    It needs plain characters, no link, and no parent that others may write to. So /tmp is not accepted.
    """
    return (
        bool(re.fullmatch(_PLAIN_PATH, str(folder), re.ASCII))
        and os.access(folder, os.W_OK)
        and not any(part.stat().st_mode & (stat.S_IWGRP | stat.S_IWOTH) for part in (folder, *folder.parents))
    )


def _parent() -> Path:
    folders = cache_folder(), expanded("~"), Path.cwd(), os.environ.get("XDG_RUNTIME_DIR")
    candidates = [Path(path).resolve() for path in folders if path and os.access(f"{path}/.", os.W_OK)]
    # Recent releases of msprof need only write access, so the temporary folder may still work.
    return next(filter(is_accepted, candidates), Path(tempfile.gettempdir()).resolve())
