"""Pickling the user's functions, classes and modules by value, and installed ones by name.

These bytes only pass between a caller and its own workers. None is stored.
"""

import builtins
import io
import sys
from enum import Enum
from types import CellType, FunctionType, ModuleType
from typing import Any

import cloudpickle
from cloudpickle.cloudpickle import _dynamic_class_reduce

from perfkit.snapshot.arrays import Buffers, array_recipe
from perfkit.snapshot.objects import Recipe, is_importable, recipe_for
from perfkit.snapshot.origins import is_installed, is_module

Namespace = dict[str, Any]

_FUNCTION_FIELDS = (
    *("__name__", "__qualname__", "__module__", "__doc__", "__defaults__", "__kwdefaults__"),
    *("__annotations__", "__dict__"),
)
_HOOK = "__init_subclass__"

_modules: dict[str, ModuleType] = {}


def module_for(key: str) -> ModuleType:
    """Return a worker's module object for a namespace. Its contents are swapped for each variant."""
    if key not in _modules:
        _modules[key] = ModuleType(key.partition(" ")[0])
        vars(_modules[key])["__builtins__"] = builtins
    return _modules[key]


def key_of(namespace: Namespace) -> str:
    """Return the module's name. A namespace of no module, such as one for `exec`, also gets a number."""
    name = str(namespace.get("__name__"))
    module = sys.modules.get(name)
    return name if is_module(module) and vars(module) is namespace else f"{name} {id(namespace)}"


def is_copied(value: Any) -> bool:
    """Return whether a function or class is pickled by value."""
    if type(value) is FunctionType and value.__globals__.get("__name__") in sys.modules:
        return not (is_installed(value.__globals__["__name__"]) and is_importable(value))
    if isinstance(value, type) and value.__module__ == "builtins":
        # Python's own types have this module, and so has a class that `exec` defined.
        return any(type(member) is FunctionType for member in vars(value).values())
    return not is_importable(value)


def recipe(value: Any, with_caches: bool) -> Recipe | None:
    """Return how to pickle a value, or None for the default way. A function's globals are left out."""
    kind = type(value)
    if special := recipe_for(value, with_caches):
        return special
    if is_module(value):
        return module_for, (key_of(vars(value)),)
    if kind is FunctionType and is_copied(value):
        key = key_of(value.__globals__)
        module = sys.modules[key] if is_installed(key) else Call(module_for, key)
        fields = {name: getattr(value, name) for name in _FUNCTION_FIELDS}
        return _make_function, (value.__code__, module, value.__closure__), fields, None, None, _set_fields
    if kind is CellType:
        # The cell is filled later, since a function may refer to itself. Shared cells stay shared.
        fields = {} if repr(value).endswith("empty>") else {"cell_contents": value.cell_contents}
        return _make_cell, (), fields, None, None, _set_fields
    if issubclass(kind, type) and is_copied(value):
        make, arguments, state, *_, fill = _dynamic_class_reduce(value)
        members = {member.name: vars(member) for member in value} if issubclass(value, Enum) else {}
        # With its tracking id, which is next to last, cloudpickle would give all variants one class.
        untracked = (*arguments[:-2], None, None)
        contents = state, fill, members
        return _make_class, (make, untracked, value.__mro__[1:]), contents, None, None, _fill_class
    return None


class Call:
    """Unpickles as the result of a call."""

    def __init__(self, function: Any, *arguments: Any) -> None:
        self._recipe = function, arguments

    def __reduce__(self) -> Recipe:
        return self._recipe


def _make_function(code: Any, module: ModuleType, closure: tuple[CellType, ...] | None) -> FunctionType:
    return FunctionType(code, vars(module), None, None, closure)


def _make_class(make: Any, arguments: tuple[Any, ...], ancestors: tuple[type, ...]) -> type:
    """Create a class without the user's `__init_subclass__`, which ran already and may need arguments."""
    hooks = {base: vars(base)[_HOOK] for base in ancestors if _HOOK in vars(base) and is_copied(base)}
    for base in hooks:
        delattr(base, _HOOK)
    try:
        return make(*arguments)
    finally:
        for base, hook in hooks.items():
            setattr(base, _HOOK, hook)


def _fill_class(kind: Any, contents: tuple[Any, Any, dict[str, dict[str, Any]]]) -> None:
    state, fill, members = contents
    fill(kind, state)
    for name, attributes in members.items():
        vars(kind[name]).update(attributes)


def _make_cell() -> CellType:
    return CellType()


def _set_fields(target: Any, fields: dict[str, Any]) -> None:
    for name, value in fields.items():
        setattr(target, name, value)


class Pickler(cloudpickle.Pickler):
    """`replacements` has a recipe for some objects, by their `id`."""

    def __init__(self, stream: io.BytesIO, with_caches: bool, replacements: dict[int, Recipe]) -> None:
        super().__init__(stream)
        self._with_caches = with_caches
        self._replacements = replacements
        self._buffers: Buffers = {}

    def reducer_override(self, value: Any) -> Any:
        special = self._replacements.get(id(value)) or array_recipe(value, self._buffers)
        return special or recipe(value, self._with_caches) or super().reducer_override(value)
