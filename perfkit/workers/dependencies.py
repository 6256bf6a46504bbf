"""What a worker's results depend on besides the code that it was sent: files, and its environment."""

import hashlib
import importlib.util
import os
import re
import sys
import uuid
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any

from perfkit.plain import digest
from perfkit.snapshot.libraries import is_built_by_triton, is_users_library, loaded_libraries
from perfkit.snapshot.origins import STACK, file_of, is_third_party, package_of
from perfkit.workers.operator_packages import package_files
from perfkit.workers.turns import FOLDER_VARIABLE

A_PROGRAM = "(whatever a program that it started has read)"
_PACKAGE = Path(__file__).parents[1]
# Reading a larger file would take too long, so its size and times stand for it.
_LARGEST_HASHED_BYTES = 2**28
# These differ between two shells or notebook kernels that are otherwise the same.
_OF_THE_SHELL = re.compile(
    rf"_|SHLVL|OLDPWD|COLUMNS|LINES|DISPLAY|WINDOWID|STY|PYTEST_CURRENT_TEST|{FOLDER_VARIABLE}"
    r"|(JPY|SSH|TERM|TMUX|RAY|XDG_SESSION).*"
)
# What these read and run follows from the kernel's code and from their own versions.
_TOOLS = ("perfkit", "triton", "numba", "llvmlite", "torch_npu", "torch._inductor", "torch._dynamo")
_FILE_NAME = re.compile(r"[\w./-]*\w\.[a-z]{2,4}")
_STARTS_A_PROGRAM = {"subprocess.Popen", "os.system", "os.posix_spawn", "os.exec"}

_recording: list["Reads"] = []


def environment_digest() -> str:
    variables = [pair for pair in os.environ.items() if not _OF_THE_SHELL.fullmatch(pair[0])]
    return digest(sorted(variables), str(Path.cwd()))


def installed_digest() -> str:
    """Return a digest of perfkit and of the custom operator packages that may be loaded."""
    return digest(perfkit_digest(), *map(path_digest, package_files()))


@cache
def perfkit_digest() -> str:
    """Return a digest of perfkit. It is cached, so that it describes the code that was imported."""
    files = sorted([*_PACKAGE.rglob("*.py"), *_PACKAGE.glob("*.toml")])
    return digest(*map(path_digest, files))


def path_digest(path: str | Path) -> str:
    """Return a digest of a file's contents, or of the sizes and times of the files in a folder."""
    path = Path(path)
    try:
        if path.is_dir():
            return digest(stamps(file for file in sorted(path.rglob("*")) if file.suffix != ".pyc"))
        if not (path.is_file() and path.stat().st_size):
            return "missing or empty"
        if path.stat().st_size > _LARGEST_HASHED_BYTES:
            return digest(stamps([path]))
        return hashlib.sha256(path.read_bytes()).hexdigest()[:24]
    except OSError as error:
        return type(error).__name__


def stamps(paths: Iterable[Path]) -> list[tuple[int, int]]:
    return [(path.stat().st_size, path.stat().st_ctime_ns) for path in paths if path.is_file()]


class Reads:
    """The files that kernels read, each with its digest at that time."""

    def __init__(self) -> None:
        self._digests: dict[str, str] = {}
        self._named: dict[str, str] = {}
        self._libraries, self._modules = set(loaded_libraries()), set(sys.modules)
        _install_hook()

    @contextmanager
    def recording(self) -> Iterator[None]:
        _recording.append(self)
        try:
            yield
        finally:
            _recording.remove(self)

    def add(self, paths: Iterable[str]) -> None:
        for path in map(os.path.abspath, paths):
            if path not in self._digests:
                # Set first, because hashing opens the file too.
                self._digests[path] = ""
                self._digests[path] = path_digest(path)

    def add_named(self, texts: Collection[str]) -> None:
        """Add the files that the Python code names. C code may read them, and that cannot be seen."""
        folders = [text for text in texts if os.path.isdir(text)]  # noqa: PTH112
        for text in [*texts, *(f"{folder}/{name}" for folder in folders for name in texts)]:
            # A missing file counts too, as when a kernel looks for a tuned.json. These tests take any text.
            may_appear = _FILE_NAME.fullmatch(text) and os.path.isdir(os.path.dirname(text) or ".")  # noqa: PTH112, PTH120
            if os.path.isfile(text) or (may_appear and text not in sys.modules):  # noqa: PTH113
                self._named.setdefault(os.path.abspath(text), path_digest(text))  # noqa: PTH100

    def digests(self) -> dict[str, str]:
        """Return each file's digest, including the libraries and third-party packages that were loaded."""
        paths = list(filter(is_users_library, loaded_libraries().keys() - self._libraries))
        for package in filter(is_third_party, set(map(package_of, sys.modules.keys() - self._modules))):
            file = Path(file_of(sys.modules[package]))
            if file.name:
                paths.append(str(file.parent if file.name == "__init__.py" else file))
        self.add(path for path in paths if not is_built_by_triton(path))
        return self._named | self._digests

    def note(self, event: str, arguments: tuple[Any, ...]) -> None:
        if event in _STARTS_A_PROGRAM:
            if not _is_by_a_tool():
                self._digests.setdefault(A_PROGRAM, uuid.uuid4().hex)
            return
        target, _, flags = arguments
        if isinstance(target, int):
            return
        path = os.path.abspath(os.fsdecode(target))  # noqa: PTH100
        if flags & (os.O_WRONLY | os.O_TRUNC | os.O_EXCL):
            self._named.pop(path, None)
            return
        if path.endswith(".pyc") and "__pycache__" in path:
            path = importlib.util.source_from_cache(path)
        is_system = path.startswith(("/proc/", "/sys/", "/dev/")) or not is_users_library(path)
        if path in self._digests or is_system or Path(path).is_dir():
            return
        if path.endswith(".py") or not _is_by_a_tool():
            self.add([path])


def _is_by_a_tool() -> bool:
    """Return whether the nearest caller outside Python's library is a compiler, or perfkit."""
    frame: Any = sys._getframe()
    while frame:
        module = str(frame.f_globals.get("__name__"))
        if module != __name__ and package_of(module) not in sys.stdlib_module_names:
            return module.startswith(_TOOLS) and package_of(module) in STACK
        frame = frame.f_back
    return False


@cache
def _install_hook() -> None:
    watched = {"open", *_STARTS_A_PROGRAM}

    def hook(event: str, arguments: tuple[Any, ...]) -> None:
        if event in watched and _recording:
            _recording[-1].note(event, arguments)

    sys.addaudithook(hook)
