"""Finding what a value refers to, and a digest of it that is the same in every process."""

import ctypes
import dis
import hashlib
import os
import re
import sys
import zlib
from collections.abc import Iterable, Iterator
from functools import lru_cache
from types import CodeType, FunctionType
from typing import Any

import cloudpickle
import numpy as np
import torch
from numba.core.dispatcher import Dispatcher

from perfkit.core.tensors import checksum
from perfkit.plain import digest
from perfkit.snapshot.arrays import require_plain_format
from perfkit.snapshot.libraries import is_address, path_of
from perfkit.snapshot.origins import file_of, is_extension, is_installed, is_module
from perfkit.snapshot.pickling import Namespace, is_copied, key_of, module_for, recipe
from perfkit.snapshot.shared import SCALARS

GlobalKey = tuple[str, str]
"""A namespace's key, and the name of a global in it."""

# With one of these, code can reach any global without naming it.
_DYNAMIC = {"globals", "eval", "exec"}
# Python's own entries in a class, which hold line numbers and caches.
_CLASS_INTERNALS = re.compile(r"__(doc|firstlineno|static_attributes|slotnames|annotat\w+)__|_abc_impl")
_NOT_COPIED = re.compile(r"__(builtins|loader|spec|cached|warningregistry)__|@.*")
_IPYTHON_NAMES = re.compile(r"_+|_i*\d*|_[iod]h|In|Out|get_ipython|exit|quit|open")


class Survey:
    """Collects the globals, modules and libraries that some values need in another process."""

    def __init__(self, with_caches: bool) -> None:
        self._with_caches = with_caches
        self.namespaces: dict[str, Namespace] = {}
        self.modules: set[str] = set()
        """The keys of the namespaces that are copied completely."""
        self.globals: dict[GlobalKey, Any] = {}
        self.digests: dict[GlobalKey, str] = {}
        self.uncopyable: dict[GlobalKey, str] = {}
        """For a global that cannot be copied, the type of the object in it that is the cause."""
        self.names: set[str] = set()
        """Every name and short text in the code."""
        self.has_classes = False
        self.functions: list[FunctionType] = []
        self.installed: dict[int, Any] = {}
        """Installed modules, classes and functions, by their `id`."""
        self.libraries: set[str] = set()
        self.paths: set[str] = set()
        self._pending: list[GlobalKey] = []
        self._uncopyable_type = ""

    @property
    def size(self) -> int:
        return len(self.names) + len(self.installed) + len(self.globals)

    def add(self, value: Any) -> tuple[str, str]:
        """Collect the value's globals, recursively. Return the same as `digest_of`."""
        result = self.digest_of(value)
        while self._pending:
            global_key = self._pending.pop()
            self.digests[global_key], uncopyable_type = self.digest_of(self.globals[global_key])
            if is_address(self.globals[global_key]):
                uncopyable_type = "memory address"
            if uncopyable_type:
                self.uncopyable[global_key] = uncopyable_type
        return result

    def digest_of(self, value: Any) -> tuple[str, str]:
        """Return a digest of the value without its globals, and a type in it that cannot be copied or ""."""
        self._uncopyable_type = ""
        try:
            return digest(*self._parts(value, {})), self._uncopyable_type
        except RecursionError:
            return "", f"deeply nested {type(value).__name__}"

    def checksums_of(self, value: Any) -> list[int]:
        """Return a checksum for each part of a value, so that parts can be compared one by one."""
        try:
            return [zlib.crc32(ascii(part).encode()) for part in self._parts(value, {})]
        except RecursionError:
            return []

    def _parts(self, value: Any, seen: dict[int, tuple[int, Any]]) -> Iterator[Any]:
        kind = type(value)
        if kind is bytes or kind is bytearray:
            yield hashlib.sha256(value).hexdigest()
        elif kind in SCALARS:
            if kind is str:
                self._add_text(value)
            yield value
        elif kind is set or kind is frozenset:
            yield sorted(digest(*self._parts(item, dict(seen))) for item in value)
        elif kind is not tuple and id(value) in seen:
            yield "again", seen[id(value)][0]
        else:
            if kind is not tuple:
                # The value is kept so that no other object gets its `id`.
                seen[id(value)] = len(seen), value
            members = list(self._members(value))
            yield kind.__name__, len(members)
            for member in members:
                yield from self._parts(member, seen)

    def _members(self, value: Any) -> Iterable[Any]:
        kind = type(value)
        if kind is tuple or kind is list:
            return value
        if kind is dict:
            return list(value.items())
        if kind is CodeType:
            self.names.update(value.co_names)
            return value.co_code, value.co_consts, value.co_names, value.co_varnames
        if is_module(value):
            return [self._add_module(value)]
        if issubclass(kind, os.PathLike):
            self._add_text(str(value))
        if issubclass(kind, ctypes.CDLL) and (path := path_of(value)):
            self.libraries.add(path)
        try:
            return self._pickled_parts(value)
        except Exception:
            self._uncopyable_type = self._uncopyable_type or kind.__name__
            return _visible_parts(value)

    def _pickled_parts(self, value: Any) -> Iterable[Any]:
        """Return the parts that pickle would rebuild the value from."""
        kind = type(value)
        if not self._with_caches:
            # An `env` may give those globals another value.
            self._add_referring_globals(value)
        if kind is torch.Tensor:
            require_plain_format(value)
            is_dense = value.layout == torch.strided and not (value.is_meta or value.is_quantized)
            return str(value.device), checksum(value) if is_dense else repr(value)
        if kind is np.ndarray:
            return value.strides, value.__reduce__()[2]
        if issubclass(kind, Dispatcher):
            # Numba's own state has a random id.
            return value.py_func, value.targetoptions
        reduced = recipe(value, self._with_caches)
        if reduced and kind is FunctionType and isinstance(reduced[1][0], CodeType):
            self._add_function(value)
            return value.__code__, value.__closure__, value.__defaults__, value.__kwdefaults__, vars(value)
        if reduced and issubclass(kind, type) and is_copied(value) and len(reduced) > 2:
            self.has_classes = True
            (attributes, _), *_ = reduced[2]
            members = [
                (name, member) for name, member in attributes.items() if not _CLASS_INTERNALS.match(name)
            ]
            return value.__name__, value.__bases__, members
        if not reduced and (kind is FunctionType or issubclass(kind, type)):
            self.installed[id(value)] = value
            return (f"{value.__module__}.{value.__qualname__}",)
        reducer = cloudpickle.Pickler.dispatch_table.get(kind)
        reduced = reduced or (reducer(value) if reducer else value.__reduce_ex__(4))
        if isinstance(reduced, str):
            self.installed[id(value)] = value
            return [reduced]
        return [list(part) if isinstance(part, Iterator) else part for part in reduced]

    def _add_text(self, text: str) -> None:
        if len(text) < 200 and re.fullmatch(r"[\w.:]+", text):
            self.names.update([text, *re.split(r"[.:]+", text)])
        if len(text) < 4096 and re.search(r"[./]", text):
            self.paths.add(text)

    def _add_module(self, module: Any) -> str:
        name = str(vars(module).get("__name__"))
        if is_extension(module):
            self.libraries.add(os.path.realpath(file_of(module)))
        reduced = recipe(module, self._with_caches)
        if reduced and reduced[0] is module_for:
            self._add_all_globals(key_of(vars(module)), vars(module))
        else:
            self.installed[id(module)] = module
            self._add_text(name)
        return name

    def _add_function(self, function: FunctionType) -> None:
        key = key_of(function.__globals__)
        if is_installed(key):
            self.installed[id(sys.modules[key])] = sys.modules[key]
            return
        self.functions.append(function)
        named = names_in(function.__code__, "LOAD_GLOBAL", "LOAD_NAME", "STORE_GLOBAL")
        if named & _DYNAMIC or {"modules", "__name__"} <= set(function.__code__.co_names):
            self._add_all_globals(key, function.__globals__)
        self._add_globals(key, function.__globals__, [*sorted(named), "__name__", "__package__", "__file__"])

    def _add_referring_globals(self, value: Any) -> None:
        """Also copy the globals that refer to this value in the module that defines it."""
        is_code = type(value) is FunctionType or issubclass(type(value), type)
        module_name = str((value if is_code else type(value)).__module__)
        if is_module(sys.modules.get(module_name)) and not is_installed(module_name):
            namespace = vars(sys.modules[module_name])
            if names := [name for name, other in list(namespace.items()) if other is value]:
                self._add_globals(module_name, namespace, names)

    def _add_all_globals(self, key: str, namespace: Namespace) -> None:
        self.modules.add(key)
        names = [name for name in namespace if isinstance(name, str) and not _NOT_COPIED.fullmatch(name)]
        if "get_ipython" in namespace:
            names = [name for name in names if not _IPYTHON_NAMES.fullmatch(name)]
        self._add_globals(key, namespace, names)

    def _add_globals(self, key: str, namespace: Namespace, names: Iterable[str]) -> None:
        self.namespaces[key] = namespace
        for name in names:
            if name in namespace and (key, name) not in self.globals:
                value = namespace[name]
                self.globals[key, name] = list(value) if name == "__path__" else value
                self._pending.append((key, name))


def _visible_parts(value: Any) -> list[Any]:
    """Return what can be compared of an object that cannot be pickled."""
    text = value.code if type(value).__name__ in ("ScriptFunction", "ScriptMethod") else repr(value)
    return [re.sub(r"0x[0-9a-f]+", "", text), getattr(value, "__dict__", None)]


@lru_cache(maxsize=4096)
def names_in(code: CodeType, *opnames: str) -> frozenset[str]:
    """Return the names that these instructions use, in the code and in the functions that it defines."""
    inner = [names_in(item, *opnames) for item in code.co_consts if isinstance(item, CodeType)]
    matching = [instruction for instruction in dis.get_instructions(code) if instruction.opname in opnames]
    return frozenset(
        instruction.argval for instruction in matching if isinstance(instruction.argval, str)
    ).union(*inner)
