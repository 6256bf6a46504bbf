"""How to copy the objects that kernels are made of, where pickle would fail or lose something."""

import _ctypes
import contextvars
import ctypes
import functools
import gc
import importlib
import importlib.util
import linecache
import operator
import sys
import threading
import weakref
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from importlib.machinery import ExtensionFileLoader, ModuleSpec
from types import BuiltinFunctionType, FunctionType, ModuleType
from typing import Any

import numpy as np
import torch
from numba.core.serialize import ReduceMixin
from torch._library.custom_ops import OPDEFS, CustomOpDef

from perfkit.snapshot.libraries import path_of
from perfkit.snapshot.numba_code import numba_recipe
from perfkit.snapshot.origins import (
    INSTALLED,
    file_of,
    is_extension,
    is_installed,
    is_module,
    is_users_callable,
)

Recipe = tuple[Any, ...]
"""What `__reduce__` returns: a function and its arguments, and optionally a state and its setter."""

CachedFunction = type(functools.cache(len))
_LOCKS: dict[type, Any] = {type(threading.Lock()): threading.Lock, type(threading.RLock()): threading.RLock}


def recipe_for(value: Any, with_caches: bool) -> Recipe | None:
    """None if pickle's own way is right. `with_caches` adds stored results and compiled Numba code."""
    kind = type(value)
    if kind in _LOCKS:
        return _LOCKS[kind], ()
    if kind in (weakref.WeakKeyDictionary, weakref.WeakValueDictionary):
        return kind, (dict(value),)
    if kind is threading.local:
        return kind, (), vars(value), None, None, _set_state
    if kind is contextvars.ContextVar:
        return _context_variable, (
            value.name,
            contextvars.Context().run(_values_of, value),
            _values_of(value),
        )
    if kind is ThreadPoolExecutor and "_initializer" in vars(value):
        return kind, (value._max_workers, value._thread_name_prefix, value._initializer, value._initargs)
    if _drops_state(kind):
        return object.__new__, (kind,), dict(vars(value)), None, None, _set_state
    if kind is CachedFunction and not is_importable(value):
        state = vars(value), _stored_results(value) if with_caches else []
        return _cached, (value.cache_parameters(),), state, None, None, _fill_cached
    if issubclass(kind, ReduceMixin):
        return numba_recipe(value, with_caches)
    if kind.__name__ in ("JITFunction", "InterpretedFunction"):
        lines = linecache.getlines(value.fn.__code__.co_filename)
        names = "do_not_specialize", "do_not_specialize_on_alignment", "debug", "noinline"
        return _triton_kernel, (value.fn, lines, {name: vars(value).get(name) or None for name in names})
    if kind is BuiltinFunctionType and _is_member_of_module(value):
        return _member, (sys.modules[value.__module__], value.__name__)
    return _for_module(value) or _for_torch(value) or _for_ctypes(value)


def is_importable(value: Any) -> bool:
    """Whether a worker finds this function or class under its name in an installed module."""
    home = getattr(value, "__module__", None)
    try:
        return is_installed(home) and operator.attrgetter(value.__qualname__)(sys.modules[str(home)]) is value
    except (AttributeError, KeyError):
        return False


def _is_member_of_module(function: BuiltinFunctionType) -> bool:
    """Whether it is found through its module. pickle's way fails after a patch, and for pybind11."""
    home = sys.modules.get(function.__module__)
    if home is None:
        return False
    is_in_place = vars(home).get(function.__name__) is function
    return is_extension(home) if is_in_place else function.__self__ is home


def _member(module: ModuleType, name: str) -> Any:
    return getattr(module, name)


def _drops_state(kind: type) -> bool:
    """Whether a `__getstate__` may leave out something that a call uses, such as a module's compiled code."""
    method = getattr(kind, "__getstate__", None)
    is_plain = kind.__new__ is object.__new__ and kind.__reduce__ is object.__reduce__
    if (
        type(method) is not FunctionType
        or not is_plain
        or any(vars(base).get("__slots__") for base in kind.__mro__)
    ):
        return False
    return method is torch.nn.Module.__getstate__ or is_users_callable(method)


def _set_state(target: Any, state: dict[str, Any]) -> None:
    vars(target).update(state)


def _values_of(variable: contextvars.ContextVar[Any]) -> list[Any]:
    try:
        return [variable.get()]
    except LookupError:
        return []


def _context_variable(name: str, default: list[Any], current: list[Any]) -> Any:
    variable = contextvars.ContextVar(name, default=default[0]) if default else contextvars.ContextVar(name)
    if current:
        variable.set(current[0])
    return variable


def _triton_kernel(function: FunctionType, source_lines: list[str], options: dict[str, Any]) -> Any:
    # Triton compiles from source text, and a notebook's cell is in no file.
    name = function.__code__.co_filename
    linecache.cache[name] = sum(map(len, source_lines)), None, source_lines, name
    given = {option: value for option, value in options.items() if value}
    return importlib.import_module("triton").jit(function, **given)


def _stored_results(function: Any) -> list[tuple[tuple[Any, ...], dict[str, Any], Any]]:
    """The arguments and the result of each call in a `functools` cache. Only the collector lists them."""
    parts, parameters = gc.get_referents(function), function.cache_parameters()
    *_, table, _ = (part for part in parts if type(part) is dict)
    if parameters["maxsize"] is not None and table:
        # Such a cache lists each key and its result before its table, which holds only links.
        entries = parts[1 : max(place for place, part in enumerate(parts) if part is table)]
        step = len(entries) // len(table)
        table = dict(zip(entries[::step], entries[1::step], strict=True))
    return [(*_arguments_in(key, parameters["typed"]), result) for key, result in table.items()]


def _arguments_in(key: Any, is_typed: bool) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """A key has the positional arguments, a marker, each keyword's name and value, and maybe their types."""
    parts = key if type(key) is tuple else (key,)
    marker = next((place for place, part in enumerate(parts) if type(part) is object), None)
    if marker is None:
        return parts[: len(parts) // 2] if is_typed else parts, {}
    end = len(parts) - (marker + (len(parts) - 2 * marker - 1) // 3 if is_typed else 0)
    return parts[:marker], dict(zip(parts[marker + 1 : end : 2], parts[marker + 2 : end : 2], strict=True))


def _cached(parameters: dict[str, Any]) -> Any:
    def compute(*arguments: Any, **keywords: Any) -> Any:
        return cached.__wrapped__(*arguments, **keywords)

    cached = functools.lru_cache(**parameters)(compute)
    return cached


def _fill_cached(cached: Any, state: tuple[dict[str, Any], list[Any]]) -> None:
    attributes, calls = state
    for arguments, keywords, result in calls:
        cached.__wrapped__ = lambda *_, _result=result, **__: _result
        cached(*arguments, **keywords)
    vars(cached).update(attributes)


def _for_module(value: Any) -> Recipe | None:
    if not is_module(value):
        return None
    name = vars(value).get("__name__", "")
    if is_extension(value) and not (sys.modules.get(name) is value and file_of(value).startswith(INSTALLED)):
        return _extension, (name, file_of(value))
    if sys.modules.get(name) is value:
        return (importlib.import_module, (name,)) if is_installed(name) else None
    return (_member_of_torch, (name,)) if name.startswith("torch.") else None


def _extension(name: str, file: str) -> ModuleType:
    """By its file, since torch's `cpp_extension.load` builds modules that no import can find."""
    if file_of(sys.modules.get(name)) != file:
        loader = ExtensionFileLoader(name, file)
        sys.modules[name] = importlib.util.module_from_spec(ModuleSpec(name, loader, origin=file))
        sys.modules[name].__file__ = file
        loader.exec_module(sys.modules[name])
    return sys.modules[name]


def _for_torch(value: Any) -> Recipe | None:
    kind = type(value)
    if issubclass(kind, torch._ops.OpOverload | torch._ops.OpOverloadPacket):
        return _member_of_torch, (f"torch.ops.{value}",)
    if kind is CustomOpDef:
        definition = value._namespace, value._name, value._schema, value._init_fn
        return _custom_op, definition, (value._backend_fns, value._abstract_fn), None, None, _fill_custom_op
    if kind is FunctionType and "_torchdynamo_orig_callable" in vars(value):
        # What torch.compile applied to the function. It holds the backend and the options.
        for cell in value.__closure__ or ():
            if type(cell.cell_contents).__name__ == "OptimizeContext":
                return _applied, (cell.cell_contents, vars(value)["_torchdynamo_orig_callable"])
    return None


def _applied(decorator: Callable[[Any], Any], function: Any) -> Any:
    return decorator(function)


def _member_of_torch(name: str) -> Any:
    return operator.attrgetter(name.removeprefix("torch."))(torch)


def _custom_op(namespace: str, name: str, schema: str, function: Any) -> CustomOpDef:
    return OPDEFS.get(f"{namespace}::{name}") or CustomOpDef(namespace, name, schema, function)


def _fill_custom_op(definition: CustomOpDef, state: tuple[dict[Any, Any], Any]) -> None:
    kernels, definition._abstract_fn = state
    for device_type, kernel in kernels.items():
        if device_type not in definition._backend_fns:
            definition.register_kernel(device_type)(kernel)
    definition._backend_fns.update(kernels)


def _for_ctypes(value: Any) -> Recipe | None:
    kind = type(value)
    if issubclass(kind, ctypes.CDLL):
        functions = {name: member for name, member in vars(value).items() if not name.startswith("_")}
        return kind, (path_of(value),), functions
    if issubclass(kind, _ctypes.CFuncPtr) and "__name__" in vars(value):
        state = value.argtypes, value.restype, value.errcheck
        return operator.getitem, (value._objects["0"], value.__name__), state, None, None, _declare
    if not issubclass(kind, type):
        return None
    if issubclass(value, ctypes.c_void_p) and hasattr(value, "_dtype_"):
        return np.ctypeslib.ndpointer, (value._dtype_, value._ndim_, value._shape_, value._flags_)
    if issubclass(value, ctypes._Pointer) and hasattr(value, "_type_"):
        return ctypes.POINTER, (value._type_,)
    if issubclass(value, ctypes.Array) and hasattr(value, "_type_"):
        return operator.mul, (value._type_, value._length_)
    return None


def _declare(function: Any, state: tuple[Any, Any, Any]) -> None:
    function.argtypes, function.restype, check = state
    if check:
        function.errcheck = check
