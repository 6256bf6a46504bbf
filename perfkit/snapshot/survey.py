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

Place = tuple[str, str]
"""A namespace's key, and the name of a global in it."""

# With one of these, code can reach any global without naming it.
_DYNAMIC = {"globals", "eval", "exec"}
# Python's own entries in a class, which hold line numbers and caches.
_BOOKKEEPING = re.compile(r"__(doc|firstlineno|static_attributes|slotnames|annotat\w+)__|_abc_impl")
_NOT_COPIED = re.compile(r"__(builtins|loader|spec|cached|warningregistry)__|@.*")
_IPYTHONS = re.compile(r"_+|_i*\d*|_[iod]h|In|Out|get_ipython|exit|quit|open")


class Survey:
    """Collects what the values that it is given need in another process."""

    def __init__(self, with_caches: bool) -> None:
        self._with_caches = with_caches
        self.namespaces: dict[str, Namespace] = {}
        self.modules: set[str] = set()
        """The keys of the namespaces that are copied whole."""
        self.globals: dict[Place, Any] = {}
        self.digests: dict[Place, str] = {}
        self.uncopyable: dict[Place, str] = {}
        """For a global that cannot be copied, the type of the object in it that is the cause."""
        self.names: set[str] = set()
        """Every name and short text in the code."""
        self.has_classes = False
        self.functions: list[FunctionType] = []
        self.installed: dict[int, Any] = {}
        """Installed modules, classes and functions, by their `id`."""
        self.libraries: set[str] = set()
        self.paths: set[str] = set()
        self._waiting: list[Place] = []
        self._obstacle = ""

    @property
    def size(self) -> int:
        return len(self.names) + len(self.installed) + len(self.globals)

    def add(self, value: Any) -> tuple[str, str]:
        """Returns the value's digest, which leaves out its globals, and what in it cannot be copied."""
        result = self.digest_of(value)
        while self._waiting:
            place = self._waiting.pop()
            self.digests[place], obstacle = self.digest_of(self.globals[place])
            if is_address(self.globals[place]):
                obstacle = "memory address"
            if obstacle:
                self.uncopyable[place] = obstacle
        return result

    def digest_of(self, value: Any) -> tuple[str, str]:
        self._obstacle = ""
        try:
            return digest(*self._parts(value, {})), self._obstacle
        except RecursionError:
            return "", f"deeply nested {type(value).__name__}"

    def summary_of(self, value: Any) -> list[int]:
        """A checksum for each part of a value, so that parts can be compared one by one."""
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
                self._note_text(value)
            yield value
        elif kind is set or kind is frozenset:
            yield sorted(digest(*self._parts(item, dict(seen))) for item in value)
        elif kind is not tuple and id(value) in seen:
            yield "again", seen[id(value)][0]
        else:
            if kind is not tuple:
                # The value is kept so that its address stays taken.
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
            return [self._note_module(value)]
        if issubclass(kind, os.PathLike):
            self._note_text(str(value))
        if issubclass(kind, ctypes.CDLL) and (path := path_of(value)):
            self.libraries.add(path)
        try:
            return self._ingredients(value)
        except Exception:
            self._obstacle = self._obstacle or kind.__name__
            return _visible_parts(value)

    def _ingredients(self, value: Any) -> Iterable[Any]:
        """What pickle would make the value from."""
        kind = type(value)
        if not self._with_caches:
            # An `env` may give those globals another value.
            self._want_holders(value)
        if kind is torch.Tensor:
            require_plain_format(value)
            is_dense = value.layout == torch.strided and not (value.is_meta or value.is_quantized)
            return str(value.device), checksum(value) if is_dense else repr(value)
        if kind is np.ndarray:
            return value.strides, value.__reduce__()[2]
        if issubclass(kind, Dispatcher):
            # Numba's own state has a random id.
            return value.py_func, value.targetoptions
        made = recipe(value, self._with_caches)
        if made and kind is FunctionType and isinstance(made[1][0], CodeType):
            self._note_function(value)
            return value.__code__, value.__closure__, value.__defaults__, value.__kwdefaults__, vars(value)
        if made and issubclass(kind, type) and is_copied(value) and len(made) > 2:
            self.has_classes = True
            members = made[2][0][0].items()
            return (
                value.__name__,
                value.__bases__,
                [pair for pair in members if not _BOOKKEEPING.match(pair[0])],
            )
        if not made and (kind is FunctionType or issubclass(kind, type)):
            self.installed[id(value)] = value
            return (f"{value.__module__}.{value.__qualname__}",)
        reducer = cloudpickle.Pickler.dispatch_table.get(kind)
        made = made or (reducer(value) if reducer else value.__reduce_ex__(4))
        if isinstance(made, str):
            self.installed[id(value)] = value
            return [made]
        return [list(part) if isinstance(part, Iterator) else part for part in made]

    def _note_text(self, text: str) -> None:
        if len(text) < 200 and re.fullmatch(r"[\w.:]+", text):
            self.names.update([text, *re.split(r"[.:]+", text)])
        if len(text) < 4096 and re.search(r"[./]", text):
            self.paths.add(text)

    def _note_module(self, module: Any) -> str:
        key, name = key_of(vars(module)), str(vars(module).get("__name__"))
        if is_extension(module):
            self.libraries.add(os.path.realpath(file_of(module)))
        made = recipe(module, self._with_caches)
        if made and made[0] is module_for:
            self._want_all(key, vars(module))
        else:
            self.installed[id(module)] = module
            self._note_text(name)
        return name

    def _note_function(self, function: FunctionType) -> None:
        key = key_of(function.__globals__)
        if is_installed(key):
            self.installed[id(sys.modules[key])] = sys.modules[key]
            return
        self.functions.append(function)
        named = names_in(function.__code__, "LOAD_GLOBAL", "LOAD_NAME", "STORE_GLOBAL")
        if named & _DYNAMIC or {"modules", "__name__"} <= set(function.__code__.co_names):
            self._want_all(key, function.__globals__)
        self._want(key, function.__globals__, [*sorted(named), "__name__", "__package__", "__file__"])

    def _want_holders(self, value: Any) -> None:
        """Also copy the globals of its own module that hold a function, a class or an object."""
        is_code = type(value) is FunctionType or issubclass(type(value), type)
        home = str((value if is_code else type(value)).__module__)
        if is_module(sys.modules.get(home)) and not is_installed(home):
            namespace = vars(sys.modules[home])
            if names := [name for name, held in list(namespace.items()) if held is value]:
                self._want(home, namespace, names)

    def _want_all(self, key: str, namespace: Namespace) -> None:
        self.modules.add(key)
        names = [name for name in namespace if isinstance(name, str) and not _NOT_COPIED.fullmatch(name)]
        if "get_ipython" in namespace:
            names = [name for name in names if not _IPYTHONS.fullmatch(name)]
        self._want(key, namespace, names)

    def _want(self, key: str, namespace: Namespace, names: Iterable[str]) -> None:
        self.namespaces[key] = namespace
        for name in names:
            if name in namespace and (key, name) not in self.globals:
                value = namespace[name]
                self.globals[key, name] = list(value) if name == "__path__" else value
                self._waiting.append((key, name))


def _visible_parts(value: Any) -> list[Any]:
    """What can be compared of an object that cannot be pickled."""
    text = value.code if type(value).__name__ in ("ScriptFunction", "ScriptMethod") else repr(value)
    return [re.sub(r"0x[0-9a-f]+", "", text), getattr(value, "__dict__", None)]


@lru_cache(maxsize=4096)
def names_in(code: CodeType, *instructions: str) -> frozenset[str]:
    """The names that these instructions use, in the code and in the functions that it defines."""
    inner = [names_in(item, *instructions) for item in code.co_consts if isinstance(item, CodeType)]
    steps = [step for step in dis.get_instructions(code) if step.opname in instructions]
    return frozenset(step.argval for step in steps if isinstance(step.argval, str)).union(*inner)
