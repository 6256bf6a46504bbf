"""The C libraries in a process, and their global variables."""

import _ctypes
import ctypes
import os
import re
import struct
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

import numpy as np

from perfkit.files import expanded
from perfkit.snapshot.origins import INSTALLED
from perfkit.snapshot.shared import Opaque, SharedState

_DELETED = " (deleted)"
_SYMBOL_TABLE, _OBJECT, _THREAD_LOCAL = 2, 1, 6
_LINK_MAP, _THREAD_LOCAL_ID = 2, 9
# An extension's module and type definitions are at least this large, and hold reference counts.
_PYTHON_TABLE_BYTES = 96
# The internal variables of compilers and of Python's binding generators.
_NOT_A_SETTING = re.compile(r"^(_ZG|_ZT|__|DW\.|completed\.|\.gomp)|pybind11|nanobind|__pyx")


class Region(NamedTuple):
    start: int
    end: int
    path: str
    is_replaced: bool


def memory_regions() -> list[Region]:
    """Return this process's memory regions, by address. `path` is empty for a region without a file."""
    regions = []
    for line in Path("/proc/self/maps").read_text(errors="replace").splitlines():
        addresses, *_, name = [*line.split(maxsplit=5), ""][:6]
        start, end = (int(address, 16) for address in addresses.split("-"))
        path = name.removesuffix(_DELETED) if name.startswith("/") else ""
        regions.append(Region(start, end, path, name.endswith(_DELETED)))
    return regions


def loaded_libraries() -> dict[str, bool]:
    """Return each library's path, and whether its file was replaced or deleted after it was loaded."""
    return {
        region.path: region.is_replaced
        for region in memory_regions()
        if re.search(r"\.so(\.|$)", region.path)
    }


def is_address(value: Any) -> bool:
    """Return whether a number is an address in this process, such as a handle from a C function."""
    return (
        type(value) is int
        and value > 2**40
        and any(region.start <= value < region.end for region in memory_regions())
    )


def is_users_library(path: str) -> bool:
    is_installed = path.startswith((*INSTALLED, "/usr/local/cuda", "/usr/local/Ascend/", "/memfd:"))
    return not (is_installed or is_built_by_triton(path))


def is_built_by_triton(path: str) -> bool:
    """Triton compiles a launcher for each kernel. Clearing its cache does not change any result."""
    home = os.environ.get("TRITON_HOME") or "~"
    folder = expanded(os.environ.get("TRITON_CACHE_DIR") or f"{home}/.triton/cache")
    return path.endswith(".so") and Path(path).resolve().is_relative_to(folder.resolve())


def path_of(library: ctypes.CDLL) -> str | None:
    """Return the full path of a loaded library, or None for the program itself."""
    if not library._name:
        return None
    # The third field of a link map is an address inside the library.
    link_map = ctypes.POINTER(ctypes.c_size_t)()
    _dlinfo()(ctypes.c_void_p(library._handle), _LINK_MAP, ctypes.byref(link_map))
    return next(region.path for region in memory_regions() if region.start <= link_map[2] < region.end)


@cache
def _dlinfo() -> Any:
    return ctypes.pythonapi.dlinfo


class GlobalLibraries(SharedState):
    """The user's libraries that were opened with RTLD_GLOBAL. Their functions replace those of later ones."""

    name = "the libraries that are opened with RTLD_GLOBAL"
    paths: ClassVar[list[str]] = []

    def read(self) -> dict[Any, Any]:
        return {"paths": Opaque("libraries", tuple(self.paths))}

    def write(self, name: Any, value: Any) -> None:
        raise TypeError("a library cannot be closed")


class LibraryVariables(SharedState):
    """The global and static variables of a loaded library, as bytes."""

    def __init__(self, path: str) -> None:
        self.name = path
        self._read_regions()
        self._base = next(region.start for region in self._regions if region.path == path)
        self._locations = {
            name: (_thread_local_address(path, offset) if is_thread_local else self._base + offset, size)
            for name, offset, size, is_thread_local in _variables_in(path)
        }
        self._seen: dict[str, tuple[bytes, Any]] = {}

    def read(self) -> dict[str, Any]:
        contents = {name: ctypes.string_at(*location) for name, location in self._locations.items()}
        changed = [name for name in contents if self._seen.get(name, (None,))[0] != contents[name]]
        # Reading the memory regions is slow, and small numbers cannot be addresses.
        if any(_words(contents[name]).max(initial=0) >= self._starts[0] for name in changed):
            self._read_regions()
        self._seen |= {name: (contents[name], self._value_of(contents[name])) for name in changed}
        return {name: value for name, (_, value) in self._seen.items()}

    def write(self, name: str, value: Any) -> None:
        address, size_bytes = self._locations[name]
        ctypes.memmove(address, value, size_bytes)

    def _read_regions(self) -> None:
        self._regions = memory_regions()
        self._starts = np.array([region.start for region in self._regions], np.uint64)
        self._ends = np.array([region.end for region in self._regions], np.uint64)

    def _value_of(self, content: bytes) -> Any:
        """Return the bytes, or an `Opaque` if they hold addresses, which are not valid in another process.

        An address inside this library is compared as an offset. All other addresses count as equal.
        """
        words = _words(content).copy()
        region_numbers = np.searchsorted(self._starts, words, side="right") - 1
        pointers = np.flatnonzero((region_numbers >= 0) & (words < self._ends[region_numbers]))
        if not len(pointers):
            return content
        is_inside = np.array([region.path == self.name for region in self._regions])[region_numbers[pointers]]
        words[pointers] = np.where(is_inside, words[pointers] - np.uint64(self._base), 1)
        return Opaque("data with an address", words.tobytes() + content[words.nbytes :])


def _thread_local_address(path: str, offset: int) -> int:
    index = (ctypes.c_size_t * 2)(0, offset)
    _dlinfo()(ctypes.c_void_p(_ctypes.dlopen(path, os.RTLD_NOLOAD)), _THREAD_LOCAL_ID, index)
    address_of = ctypes.pythonapi["__tls_get_addr"]
    address_of.restype = ctypes.c_size_t
    return int(address_of(index))


def _words(content: bytes) -> np.ndarray:
    return np.frombuffer(content, np.uint64, len(content) // 8)


class _Section(NamedTuple):
    """The first fields of an ELF section header."""

    name_offset: int
    kind: int
    flags: int
    address: int
    file_offset: int
    size_bytes: int
    link: int


def _variables_in(path: str) -> Iterator[tuple[str, int, int, bool]]:
    """Yield each variable of a 64-bit ELF file: its name, offset and size, and whether it is thread-local."""
    file = Path(path).read_bytes()
    (headers_offset,) = struct.unpack_from("<Q", file, 0x28)
    header_bytes, count, names_section = struct.unpack_from("<3H", file, 0x3A)
    sections = [
        _Section(*struct.unpack_from("<2I4QI", file, headers_offset + number * header_bytes))
        for number in range(count)
    ]

    def text_at(section_number: int, offset: int) -> str:
        start = sections[section_number].file_offset + offset
        return file[start : file.index(0, start)].decode(errors="replace")

    data_sections = {
        number: name
        for number, section in enumerate(sections)
        if (name := text_at(names_section, section.name_offset)) in (".data", ".bss")
    }
    symbol_tables = [section for section in sections if section.kind == _SYMBOL_TABLE]
    is_extension = b"PyInit_" in file
    if not symbol_tables and not is_extension:
        # A stripped library names no variable, so each section counts as one.
        for number, name in data_sections.items():
            yield name, sections[number].address, sections[number].size_bytes, False
    for table in symbol_tables:
        symbols = struct.iter_unpack("<I2BH2Q", file[table.file_offset :][: table.size_bytes])
        for name_offset, info, _, number, address, size_bytes in symbols:
            kind = info & 15
            is_thread_local = kind == _THREAD_LOCAL and number != 0
            is_variable = size_bytes and (is_thread_local or (kind == _OBJECT and number in data_sections))
            is_python_table = (
                is_extension and data_sections.get(number) == ".data" and size_bytes >= _PYTHON_TABLE_BYTES
            )
            if is_variable and not is_python_table:
                name = text_at(table.link, name_offset)
                if not _NOT_A_SETTING.search(name):
                    yield f"{name} at {address:#x}", address, size_bytes, is_thread_local
