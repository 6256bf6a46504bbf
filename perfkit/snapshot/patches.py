"""Finding what the caller has replaced in installed modules and classes."""

import sys
from collections.abc import Collection, Iterable, Iterator
from types import BuiltinFunctionType, FunctionType
from typing import Any, NamedTuple

import torch

from perfkit.snapshot.objects import is_importable
from perfkit.snapshot.origins import is_installed, is_module, is_users_callable, package_of

_FUNCTIONS = (FunctionType, BuiltinFunctionType, torch._ops.OpOverload, torch._ops.OpOverloadPacket)
# These hold the notebook's own streams and hooks.
_INTERACTIVE = ("sys", "IPython", "ipykernel", "pytest", "_pytest")


class Patch(NamedTuple):
    owner: Any
    name: str
    value: Any

    @property
    def title(self) -> str:
        return f"{self.owner.__name__}.{self.name}"


def patches_in(package: str) -> Iterator[Patch]:
    """Yield each attribute of the package's modules and classes that holds the user's code."""
    for name, module in list(sys.modules.items()):
        if package_of(name) == package and package not in _INTERACTIVE and _is_owner(module):
            classes = [item for item in list(vars(module).values()) if _is_class_of(item, name)]
            for owner in (module, *classes):
                for attribute, value in list(vars(owner).items()):
                    if is_users_callable(value) and _is_owner(owner):
                        yield Patch(owner, attribute, value)


def named_owners(installed: Iterable[Any], names: Collection[str]) -> list[Any]:
    """Return these installed modules and classes, and those among their attributes that `names` has."""
    owners = {id(item): item for item in installed if _is_owner(item)}
    pending = list(owners.values())
    while pending:
        for name, value in list(vars(pending.pop()).items()):
            if name in names and id(value) not in owners and _is_owner(value):
                owners[id(value)] = value
                pending.append(value)
    return list(owners.values())


def renamed_functions(owners: Iterable[Any], names: Collection[str]) -> Iterator[Patch]:
    """Yield installed functions that were assigned to another name, as in `F.silu = torch_npu.npu_silu`."""
    for module in filter(is_module, owners):
        for name, value in list(vars(module).items()):
            if name in names and issubclass(type(value), _FUNCTIONS) and module.__name__ not in _INTERACTIVE:
                is_renamed = value.__name__ != name or package_of(value.__module__) == "torch_npu"
                if is_renamed and (type(value) is not FunctionType or is_importable(value)):
                    yield Patch(module, name, value)


def _is_class_of(value: Any, module_name: str) -> bool:
    return issubclass(type(value), type) and vars(value).get("__module__") == module_name


def _is_owner(value: Any) -> bool:
    """Return whether this is an installed module or class, whose attributes could be patched."""
    if is_module(value):
        name = vars(value).get("__name__")
        return sys.modules.get(name) is value and is_installed(name) and name != "torch.ops"
    return issubclass(type(value), type) and is_importable(value)
