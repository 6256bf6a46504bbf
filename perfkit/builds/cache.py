"""The folders that hold builds. One counts as finished only when it has a record, which is written last."""

import fcntl
import json
import os
import re
import shutil
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from perfkit.core.variant import BuildResult
from perfkit.files import cache_folder, expanded, replace_file
from perfkit.plain import digest, json_object
from perfkit.workers.dependencies import path_digest
from perfkit.workers.process import BUILD_FOLDER_VARIABLE
from perfkit.workers.turns import POLL_S, Cancelled

# The linker sets this byte of an ELF header to 3 if a library has C++ symbols that a process holds only once.
_OS_ABI_OFFSET, _GNU_ABI = 7, 3


def cache_root() -> Path:
    return expanded(os.environ.get(BUILD_FOLDER_VARIABLE) or cache_folder() / "perfkit/builds").resolve()


class Entry:
    """One build's folder, with its record, log and lock beside it.

    A build cannot be made elsewhere and renamed, since its files and variables may hold the folder's path.
    """

    def __init__(self, name: str, key: str) -> None:
        self.folder = cache_root() / f"{re.sub(r'[^A-Za-z0-9_]', '_', name)[:40]}-{key}"
        self.log, self._record = self.folder.with_suffix(".log"), self.folder.with_suffix(".json")

    def finished(self) -> BuildResult | None:
        """Return the build, unless it is unfinished or has lost a file."""
        record = json_object(self._record.read_bytes()) if self._record.exists() else {}
        if not (record and self.folder.is_dir() and self._sizes().items() >= record["sizes"].items()):
            return None
        env = tuple(record["env"].items())
        return BuildResult(self.folder, env, record["needs_own_worker"], contents=record["contents"])

    @contextmanager
    def locked(self, is_wanted: Callable[[], bool]) -> Iterator[None]:
        """Keep other programs away from this build. Afterwards, remove what an unfinished one has left."""
        self.folder.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        with self.folder.with_suffix(".lock").open("w") as lock:
            while not _try_lock(lock.fileno()):
                if not is_wanted():
                    raise Cancelled
                time.sleep(POLL_S)
            try:
                yield
            finally:
                if not self.finished():
                    shutil.rmtree(self.folder, ignore_errors=True)

    def begin(self) -> None:
        self._record.unlink(missing_ok=True)
        if self.folder.exists():
            shutil.rmtree(self.folder)
        self.folder.mkdir()
        self.log.write_text("")

    def finish(self, env: dict[str, str]) -> None:
        needs_own_worker = bool(env) or not _can_load_beside_others(self.folder)
        sizes = self._sizes()
        files = [(name, path_digest(self.folder / name)) for name in sorted(sizes)]
        contents = digest(files, repr(env).replace(str(self.folder), ""))
        record = {"env": env, "sizes": sizes, "contents": contents, "needs_own_worker": needs_own_worker}
        replace_file(self._record, json.dumps(record).encode())

    def _sizes(self) -> dict[str, int]:
        files = (path for path in self.folder.rglob("*") if path.is_file() and path.suffix != ".pyc")
        return {str(file.relative_to(self.folder)): file.stat().st_size for file in files}


def _try_lock(descriptor: int) -> bool:
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def _can_load_beside_others(folder: Path) -> bool:
    """Return whether a process that holds another build would still run this one's code.

    A process has only one library, extension module, torch operator or C++ inline variable of each name. A
    single library that is opened by its path has no such name.
    """
    libraries = [path for path in folder.rglob("*") if ".so" in path.suffixes and path.is_file()]
    if len(libraries) != 1:
        return not libraries
    content = libraries[0].read_bytes()
    has_unique_symbols = content[_OS_ABI_OFFSET : _OS_ABI_OFFSET + 1] == bytes([_GNU_ABI])
    return not (has_unique_symbols or b"PyInit_" in content or b"5torch7Library" in content)
