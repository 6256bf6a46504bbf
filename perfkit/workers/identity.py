"""Digests of the code that a row measured. They change with an edit, and not from one process to the next."""

import dataclasses
import dis
import hashlib
import importlib.util
import inspect
import os
import re
import site
import sys
import sysconfig
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any

import torch

from perfkit.specs.tensors import checksum
from perfkit.workers.constants import SCALARS, adopted, constants_of, is_worker
from perfkit.workers.operator_packages import package_files
from perfkit.workers.sources import source_of

_PACKAGE = Path(__file__).parents[1]
_INSTALLED = tuple(
    f"{Path(str(folder))}/"
    for folder in (
        *(sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages(), _PACKAGE),
        # CANN puts its own Python packages on the path.
        os.environ.get("ASCEND_HOME_PATH"),
    )
    if folder
)
_OWN_SOURCES = ("kernels/**/*.py", "specs/**/*.py", "devices/*.py", "ops.py", "chips.*")
_IMPORTED = re.compile(r"^\s*(?:from\s+(\w+)|import\s+(.+))", re.MULTILINE)
# Python's own entries in a class, which hold line numbers, addresses and caches.
_BOOKKEEPING = re.compile(
    r"__(dict|weakref|doc|module|firstlineno|static_attributes|slotnames|annotat\w+|dataclass_\w+|repr)__|_abc_impl"
)


def digest(*parts: Any) -> str:
    """Of values whose `repr` says all about them."""
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:24]


def installed_digest() -> str:
    """Of perfkit's own kernels, cases and timers, and of the custom operator packages in reach."""
    own = [file for pattern in _OWN_SOURCES for file in sorted(_PACKAGE.glob(pattern))]
    return digest(*_contents([*own, *package_files()]))


def code_digest(*values: Any) -> str:
    """Of functions and classes, with the helpers, constants and modules that they refer to."""
    return digest(*_Walk().parts(values))


def is_installed(module_name: str | None) -> bool:
    """Whether a module is part of Python, of an installed package or of perfkit, and so not being edited."""
    top = (module_name or "").partition(".")[0]
    file = getattr(sys.modules.get(module_name or ""), "__file__", None)
    return file.startswith(_INSTALLED) if file and top != "__main__" else top in sys.builtin_module_names


def users_modules() -> dict[str, ModuleType]:
    return {
        name: module
        for name, module in list(sys.modules.items())
        if type(module) is ModuleType and vars(module).get("__file__")
        if module.__name__ != "__main__" and not is_installed(name)
    }


def modules_named_by(function: Any) -> list[ModuleType]:
    names = _names(function.__code__) if isinstance(function, FunctionType) else set()
    return [held for name in names if isinstance(held := function.__globals__.get(name), ModuleType)]


def jit_source(value: Any) -> FunctionType | None:
    """The Python function behind a Triton kernel."""
    is_kernel = type(value).__name__ in ("JITFunction", "InterpretedFunction")
    return value.fn if is_kernel else None


def compiler_of(value: Any) -> Any:
    """What `torch.compile` applied to make this function, which holds its backend and options."""
    if not (isinstance(value, FunctionType) and "_torchdynamo_orig_callable" in vars(value)):
        return None
    return next((held for held in _closure(value) if type(held).__name__ == "OptimizeContext"), None)


def torch_operator_name(value: Any) -> str | None:
    return str(value) if isinstance(value, torch._ops.OpOverload | torch._ops.OpOverloadPacket) else None


def _contents(files: Iterable[Path]) -> Iterator[str]:
    for file in files:
        with file.open("rb") as stream:
            yield hashlib.file_digest(stream, "sha256").hexdigest()


class _Walk:
    """Pickle's bytes would not do: they hold file names, line numbers and random identifiers."""

    def __init__(self) -> None:
        # The values are kept so that their addresses stay taken.
        self._seen: dict[int, tuple[int, Any]] = {}
        self._modules: set[str] = set()

    def parts(self, value: Any) -> Iterator[Any]:
        if isinstance(value, str | Path) and str(value).endswith(".so") and os.access(value, os.R_OK):
            # A library that the kernel loads by its path.
            yield from _contents([Path(value)])
        elif isinstance(value, str | Path) and str(value)[:1] == "/" and os.access(f"{value}/.", os.R_OK):
            # A build folder, in which it finds one.
            yield str(value), *_contents(sorted(Path(value).glob("*.so")))
        elif type(value) in SCALARS:
            yield value
        elif isinstance(value, bytes | bytearray):
            yield hashlib.sha256(value).hexdigest()
        elif isinstance(value, set | frozenset):
            yield sorted(map(code_digest, value))
        elif not isinstance(value, tuple) and id(value) in self._seen:
            yield "again", self._seen[id(value)][0]
        else:
            if not isinstance(value, tuple):
                self._seen[id(value)] = len(self._seen), value
            held = list(self._held_by(value))
            yield type(value).__name__, len(held)
            for item in held:
                yield from self.parts(item)

    def _held_by(self, value: Any) -> Iterable[Any]:
        if isinstance(value, tuple | list):
            return value
        if isinstance(value, Mapping):
            return value.items()
        if isinstance(value, torch.Tensor):
            return [checksum(value)]
        if isinstance(value, ModuleType):
            return [*self._module(value.__name__), *_own_members(value)]
        if isinstance(value, CodeType):
            imported = [step.argval for step in dis.get_instructions(value) if step.opname == "IMPORT_NAME"]
            sources = [self._module(name) for name in imported]
            return value.co_code, value.co_consts, value.co_names, value.co_varnames, sources
        if isinstance(value, FunctionType):
            return *self._function(value), compiler_of(value)
        if name := torch_operator_name(value):
            return [name]
        if isinstance(value, type):
            if is_installed(value.__module__):
                return [value.__module__, value.__qualname__]
            return value.__bases__, sorted(
                pair for pair in vars(value).items() if not _BOOKKEEPING.match(pair[0])
            )
        if isinstance(value, property):
            return [value.fget]
        # Compilers and caches wrap a function in state that changes as it runs.
        if inner := jit_source(value) or inspect.getattr_static(value, "__wrapped__", None):
            return getattr(value, "__wrapped__", inner), getattr(value, "targetoptions", None)
        try:
            reduced = value.__reduce_ex__(4)
        except Exception:
            # Locks, files and the like, which say nothing about what is computed.
            return []
        if isinstance(reduced, str):
            return [reduced]
        return [list(part) if isinstance(part, Iterator) else part for part in reduced]

    def _function(self, function: FunctionType) -> Iterator[Any]:
        home = function.__globals__.get("__name__", "")
        is_imported = home != "__main__" and function.__globals__ is getattr(
            sys.modules.get(home), "__dict__", 0
        )
        if is_imported:
            yield self._module(home)
        if is_imported and is_installed(home):
            yield function.__qualname__, getattr(function, "__wrapped__", None)
            # A decorator's closure holds the user's function, or its options.
            yield [value for value in _closure(function) if isinstance(value, (FunctionType, *SCALARS))]
            return
        yield function.__code__, function.__defaults__, function.__kwdefaults__, _closure(function)
        yield [pair for pair in vars(function).items() if type(pair[1]) in SCALARS]
        for name in sorted(_names(function.__code__) & function.__globals__.keys()):
            value = function.__globals__[name]
            # An imported module's source and constants are already counted, and its containers may be caches.
            is_followed = isinstance(value, int | float | str | tuple | FunctionType | ModuleType)
            is_data = name[0] != "_" and (isinstance(value, torch.Tensor) or dataclasses.is_dataclass(value))
            if is_followed or is_data or not is_imported:
                yield name, value

    def _module(self, name: str) -> list[Any]:
        """The user's own package by its files, constants and imports; an installed one by its age."""
        top = name.partition(".")[0]
        if top in self._modules or top in ("", "__main__", "perfkit", *sys.stdlib_module_names):
            return [name]
        self._modules.add(top)
        known = sys.modules.get(top)
        spec = getattr(known, "__spec__", None) if known else importlib.util.find_spec(top)
        origin = spec.origin if spec and spec.has_location else None
        if origin and origin.startswith(_INSTALLED):
            return [name, Path(origin).stat().st_mtime_ns]
        folders = map(Path, getattr(spec, "submodule_search_locations", None) or [])
        files = sorted(file for folder in folders for kind in ("*.py", "*.so") for file in folder.rglob(kind))
        files = files or [Path(file) for file in [origin] if file and Path(file).exists()]
        sources = "\n".join(file.read_text(errors="replace") for file in files if file.suffix == ".py")
        imported = {part.strip() for pair in _IMPORTED.findall(sources) for part in "".join(pair).split(",")}
        tops = sorted({re.split(r"\W", part)[0] for part in imported})
        return [name, *_contents(files), _in_memory(top), *(self._module(other) for other in tops)]


def _in_memory(package: str) -> list[tuple[str, Any]]:
    """How the modules that will run differ from their files. A worker's do only by what it was sent."""
    modules = {} if is_worker() else users_modules()
    names = sorted(name for name in adopted.keys() | modules.keys() if name.partition(".")[0] == package)
    changes = [(name, _change_in(modules[name]) if modules else adopted[name]) for name in names]
    return [(name, change) for name, change in changes if change]


def _change_in(module: ModuleType) -> Any:
    return constants_of(module) if source_of(module) else "edited"


def _own_members(module: ModuleType) -> list[tuple[str, Any]]:
    """A user's module in memory may differ from its file: a constant was set, or an edit not reloaded."""
    return [
        (name, member)
        for name, member in ([] if is_installed(module.__name__) else sorted(vars(module).items()))
        if not name.startswith("__")
        if type(member) in SCALARS
        or (callable(member) and getattr(member, "__module__", "") == module.__name__)
    ]


def _names(code: CodeType) -> set[str]:
    inner = (_names(constant) for constant in code.co_consts if isinstance(constant, CodeType))
    return {
        step.argval for step in dis.get_instructions(code) if step.opname in ("LOAD_GLOBAL", "LOAD_NAME")
    }.union(*inner)


def _closure(function: FunctionType) -> list[Any]:
    # A variable that was never assigned leaves its cell empty.
    return [cell.cell_contents for cell in function.__closure__ or () if not repr(cell).endswith("empty>")]
