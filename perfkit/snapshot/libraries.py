"""The C libraries in a process, and their global variables."""

import _ctypes
import ctypes
import os
import re
import struct
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from perfkit.snapshot.origins import INSTALLED
from perfkit.snapshot.shared import Opaque, SharedState

_DELETED = " (deleted)"
_SYMBOL_TABLE, _OBJECT, _THREAD_LOCAL = 2, 1, 6
_LINK_MAP, _THREAD_LOCAL_ID = 2, 9
# An extension's module and type definitions are at least this large, and hold reference counts.
_PYTHON_TABLE_BYTES = 96
# What compilers and Python's binding generators keep for themselves.
_NOT_A_SETTING = re.compile(r"^(_ZG|_ZT|__|DW\.|completed\.|\.gomp)|pybind11|nanobind|__pyx")


class Mapping(NamedTuple):
    start: int
    end: int
    path: str
    is_replaced: bool


def mappings() -> list[Mapping]:
    """This process's memory, in rising order. `path` is empty where no file backs it."""
    result = []
    for line in Path("/proc/self/maps").read_text(errors="replace").splitlines():
        addresses, *_, name = [*line.split(maxsplit=5), ""][:6]
        start, end = (int(address, 16) for address in addresses.split("-"))
        path = name.removesuffix(_DELETED) if name.startswith("/") else ""
        result.append(Mapping(start, end, path, name.endswith(_DELETED)))
    return result


def loaded_libraries() -> dict[str, bool]:
    """Each library's path, and whether its file was replaced or deleted after it was loaded."""
    return {part.path: part.is_replaced for part in mappings() if re.search(r"\.so(\.|$)", part.path)}


def is_address(value: Any) -> bool:
    """Whether a number points into this process, as the handle that a C function returned does."""
    return type(value) is int and value > 2**40 and any(part.start <= value < part.end for part in mappings())


def is_users_library(path: str) -> bool:
    return not path.startswith((*INSTALLED, "/usr/local/cuda", "/usr/local/Ascend/", "/memfd:"))


def path_of(library: ctypes.CDLL) -> str | None:
    """The file that was loaded, whatever name it was found by. None for the program itself."""
    if not library._name:
        return None
    # The third field of a link map is an address inside the library.
    link_map = ctypes.POINTER(ctypes.c_size_t)()
    _dlinfo()(ctypes.c_void_p(library._handle), _LINK_MAP, ctypes.byref(link_map))
    return next(part.path for part in mappings() if part.start <= link_map[2] < part.end)


@cache
def _dlinfo() -> Any:
    return ctypes.pythonapi.dlinfo


class LibraryVariables(SharedState):
    """The global and static variables of a loaded library, as bytes."""

    def __init__(self, path: str) -> None:
        self.name = path
        self._remap()
        base = next(part.start for part in self._mappings if part.path == path)
        self._places = {
            name: (_thread_local_address(path, offset) if is_thread_local else base + offset, size)
            for name, offset, size, is_thread_local in _variables_in(path)
        }
        self._seen: dict[str, tuple[bytes, Any]] = {}

    def read(self) -> dict[str, Any]:
        contents = {name: ctypes.string_at(*place) for name, place in self._places.items()}
        changed = [name for name in contents if self._seen.get(name, (None,))[0] != contents[name]]
        # Reading the mappings is slow, and small numbers cannot be addresses.
        if any(_words(contents[name]).max(initial=0) >= self._starts[0] for name in changed):
            self._remap()
        self._seen |= {name: (contents[name], self._value_of(contents[name])) for name in changed}
        return {name: value for name, (_, value) in self._seen.items()}

    def write(self, name: str, value: Any) -> None:
        ctypes.memmove(self._places[name][0], value, self._places[name][1])

    def _remap(self) -> None:
        self._mappings = mappings()
        self._starts = np.array([part.start for part in self._mappings], np.uint64)
        self._ends = np.array([part.end for part in self._mappings], np.uint64)

    def _value_of(self, content: bytes) -> Any:
        """An address means nothing in another process. One inside this library is compared as an offset."""
        words = _words(content).copy()
        parts = np.searchsorted(self._starts, words, side="right") - 1
        places = np.flatnonzero((parts >= 0) & (words < self._ends[parts]))
        if not len(places):
            return content
        base = next(part.start for part in self._mappings if part.path == self.name)
        is_inside = np.array([part.path == self.name for part in self._mappings])[parts[places]]
        words[places] = np.where(is_inside, words[places] - np.uint64(base), 1)
        return Opaque("data with an address", words.tobytes() + content[words.nbytes :])


def _thread_local_address(path: str, offset: int) -> int:
    index = (ctypes.c_size_t * 2)(0, offset)
    _dlinfo()(ctypes.c_void_p(_ctypes.dlopen(path, os.RTLD_NOLOAD)), _THREAD_LOCAL_ID, index)
    address_of = ctypes.pythonapi["__tls_get_addr"]
    address_of.restype = ctypes.c_size_t
    return int(address_of(index))


def _words(content: bytes) -> np.ndarray:
    return np.frombuffer(content, np.uint64, len(content) // 8)


def _variables_in(path: str) -> Iterator[tuple[str, int, int, bool]]:
    """Each variable in a 64-bit ELF file: its name, offset and size, and whether each thread has its own."""
    file = Path(path).read_bytes()
    (table,) = struct.unpack_from("<Q", file, 0x28)
    size, count, names_section = struct.unpack_from("<3H", file, 0x3A)
    # Each has a name, type, flags, address, file offset, size and link.
    sections = [struct.unpack_from("<2I4QI", file, table + number * size) for number in range(count)]

    def text(section: int, offset: int) -> str:
        start = sections[section][4] + offset
        return file[start : file.index(0, start)].decode(errors="replace")

    data = {
        number: name
        for number, section in enumerate(sections)
        if (name := text(names_section, section[0])) in (".data", ".bss")
    }
    symbols = [section for section in sections if section[1] == _SYMBOL_TABLE]
    is_extension = b"PyInit_" in file
    if not symbols and not is_extension:
        # A stripped library names no variable, so each section counts as one.
        yield from ((name, sections[number][3], sections[number][5], False) for number, name in data.items())
    for *_, start, length, names in symbols:
        for name, kind, _, section, address, size in struct.iter_unpack("<I2BH2Q", file[start:][:length]):
            is_thread_local = kind & 15 == _THREAD_LOCAL and section != 0
            is_variable = size and (is_thread_local or (kind & 15 == _OBJECT and section in data))
            is_pythons = is_extension and data.get(section) == ".data" and size >= _PYTHON_TABLE_BYTES
            if is_variable and not is_pythons and not _NOT_A_SETTING.search(text(names, name)):
                yield f"{text(names, name)} at {address:#x}", address, size, is_thread_local
