"""State that exists once in a process. A worker sets it for each variant, and restores it afterwards."""

import copy
import gc
import io
import os
import sys
import zlib
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from pathlib import PurePath
from types import BuiltinFunctionType, CodeType, FunctionType, SimpleNamespace
from typing import Any

import torch

from perfkit.core.tensors import checksum
from perfkit.snapshot.origins import is_module, package_of

SCALARS = (type(None), bool, int, float, complex, str, bytes)
ABSENT = "<absent>"


@dataclass(frozen=True)
class Opaque:
    """A value that can be compared between processes, and cannot be set."""

    kind: str
    summary: Any = None


class SharedState(ABC):
    name: str

    @abstractmethod
    def read(self) -> dict[Any, Any]: ...

    @abstractmethod
    def write(self, name: Any, value: Any) -> None: ...

    def differences(self, wanted: Mapping[Any, Any], current: Mapping[Any, Any]) -> list[Any]:
        return [name for name in wanted if name in current and not is_same(wanted[name], current[name])]

    def update(self, wanted: Mapping[Any, Any], current: Mapping[Any, Any]) -> None:
        for name in self.differences(wanted, current):
            self.write(name, wanted[name])

    def is_private(self, name: Any) -> bool:
        return False


def is_same(first: Any, second: Any) -> bool:
    if first is second or type(first) is not type(second):
        return first is second
    return first == second or repr(first) == repr(second)


class ProcessSettings(SharedState):
    name = "the process"

    def read(self) -> dict[Any, Any]:
        return {
            # Read the bytes, because decoding them would take longer than a small kernel does.
            "environ": dict(os.environ._data),  # type: ignore[attr-defined]
            "folder": os.getcwd(),  # noqa: PTH109
            "sys.path": list(sys.path),
            "cores": os.sched_getaffinity(0),
            "gc": gc.isenabled(),
        }

    def write(self, name: Any, value: Any) -> None:
        if name == "environ":
            for variable in os.environb.keys() - value.keys():
                del os.environb[variable]
            os.environb.update(dict(value.items() - os.environb.items()))
        elif name == "folder":
            os.chdir(value)
        elif name == "sys.path":
            sys.path[:] = value
        elif name == "cores":
            os.sched_setaffinity(0, value)
        elif value:
            gc.enable()
        else:
            gc.disable()


class Attributes(SharedState):
    """The attributes of installed modules and classes that a variant's code names, and so could patch."""

    name = "the attributes of installed modules"

    def __init__(self, attributes: Collection[tuple[Any, str]]) -> None:
        self._attributes = attributes

    def read(self) -> dict[Any, Any]:
        return {(owner, name): vars(owner).get(name, ABSENT) for owner, name in self._attributes}

    def differences(self, wanted: Mapping[Any, Any], current: Mapping[Any, Any]) -> list[Any]:
        # Importing a submodule makes it an attribute of its package, and that must stay.
        return [key for key in wanted if wanted[key] is not current[key] and not is_module(current[key])]

    def write(self, name: Any, value: Any) -> None:
        owner, attribute = name
        if value is ABSENT:
            delattr(owner, attribute)
        else:
            setattr(owner, attribute, value)


class ModuleValues(SharedState):
    """The globals of a third party's module, with the attributes of its classes and settings objects."""

    def __init__(self, name: str) -> None:
        self.name = name
        self._module = sys.modules[name]

    def read(self) -> dict[Any, Any]:
        return {name: _comparable(vars(owner)[key]) for name, owner, key in self._attributes()}

    def write(self, name: Any, value: Any) -> None:
        owner, key = next((owner, key) for other, owner, key in self._attributes() if other == name)
        members = vars(owner)
        # Change a container in key, since other modules may have imported it.
        if type(value) is type(members[key]) and type(value) in (dict, set):
            members[key].clear()
            members[key].update(_copy_of(value))
        elif type(value) is type(members[key]) is list:
            members[key][:] = _copy_of(value)
        elif isinstance(owner, type):
            setattr(owner, key, _copy_of(value))
        else:
            vars(owner)[key] = _copy_of(value)

    def is_private(self, name: Any) -> bool:
        return any(part.startswith("_") for part in name.split("."))

    def _attributes(self) -> Iterator[tuple[str, Any, str]]:
        """Yield each attribute's dotted name, the object that has it, and its key in that object."""
        module = self._module
        owners = {"": module} | {
            f"{name}.": value for name, value in list(vars(module).items()) if self._is_defined_here(value)
        }
        for prefix, owner in owners.items():
            members = vars(owner)
            for key in list(members):
                is_method = type(members[key]) is FunctionType
                if isinstance(key, str) and (is_method or not key.startswith("__")):
                    yield prefix + key, owner, key

    def _is_defined_here(self, value: Any) -> bool:
        kind = type(value)
        if issubclass(kind, type):
            return vars(value).get("__module__") == self.name
        is_of_package = kind is SimpleNamespace or package_of(kind.__module__) == package_of(self.name)
        return is_of_package and kind.__dictoffset__ != 0 and not is_module(value)


def _comparable(value: Any) -> Any:
    if _is_plain(value):
        return _copy_of(value)
    if type(value) is FunctionType:
        defaults = [item for item in (value.__defaults__, value.__kwdefaults__) if _is_plain(item)]
        return Opaque("function", (_checksum_of(value.__code__), defaults))
    if type(value) is torch.Tensor and value.device.type == "cpu":
        return Opaque("tensor", checksum(value))
    if type(value) is BuiltinFunctionType:
        return Opaque("function", value.__name__)
    # A notebook's streams are of other classes than a worker's.
    return Opaque("stream" if issubclass(type(value), io.IOBase) else type(value).__qualname__)


def _checksum_of(code: CodeType) -> int:
    constants = list(code.co_consts)
    for index, constant in enumerate(constants):
        if type(constant) is CodeType:
            constants[index] = _checksum_of(constant)
        elif type(constant) is frozenset:
            constants[index] = sorted(map(repr, constant))
    return zlib.crc32(repr((code.co_names, constants)).encode(errors="replace"), zlib.crc32(code.co_code))


def _is_plain(value: Any, depth: int = 0) -> bool:
    kind = type(value)
    if kind not in (tuple, list, set, frozenset, dict):
        return kind in SCALARS or issubclass(kind, PurePath | torch.dtype | torch.device)
    parts = [*value, *value.values()] if kind is dict else value
    # The limit on depth also stops the recursion in a container that holds itself.
    return depth < 4 and all(_is_plain(part, depth + 1) for part in parts)


def _copy_of(value: Any) -> Any:
    return copy.deepcopy(value) if type(value) in (list, set, dict) else value
