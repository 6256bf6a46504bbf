"""How to copy the objects that kernels are made of, where pickle would fail or lose something."""

import _ctypes
import contextvars
import ctypes
import functools
import gc
import importlib
import importlib.util
import inspect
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
    """Return how to pickle a value, or None if the default way is right.

    `with_caches` also copies the results in `functools` caches, and compiled Numba code.
    """
    kind = type(value)
    if kind in _LOCKS:
        return _LOCKS[kind], ()
    if kind in (weakref.WeakKeyDictionary, weakref.WeakValueDictionary):
        return kind, (dict(value),)
    if kind is threading.local:
        return kind, (), vars(value), None, None, _set_state
    if kind is contextvars.ContextVar:
        default = contextvars.Context().run(_values_of, value)
        return _context_variable, (value.name, default, _values_of(value))
    if kind is ThreadPoolExecutor and "_initializer" in vars(value):
        return kind, (value._max_workers, value._thread_name_prefix, value._initializer, value._initargs)
    if _drops_state(kind):
        return object.__new__, (kind,), dict(vars(value)), None, None, _set_state
    if kind is CachedFunction and not is_importable(value):
        state = vars(value), _cached_calls(value) if with_caches else []
        return _empty_cache, (value.cache_parameters(),), state, None, None, _fill_cache
    if issubclass(kind, ReduceMixin):
        return numba_recipe(value, with_caches)
    if kind.__name__ in ("JITFunction", "InterpretedFunction"):
        names = "do_not_specialize", "do_not_specialize_on_alignment", "debug", "noinline"
        options = {name: vars(value).get(name) or None for name in names}
        # triton-ascend takes `triton.jit(options=...)`, and `SIZE: tl.constexpr = 64` as a constant.
        options["options"] = vars(value).get("bishengir_option")
        annotations = value.fn.__globals__.get("__annotations__", {})
        constants = [name for name in value.fn.__code__.co_names if "constexpr" in str(annotations.get(name))]
        return _triton_kernel, (value.fn, _source_lines(value), options, constants)
    if kind is BuiltinFunctionType and _is_member_of_module(value):
        return _member, (sys.modules[value.__module__], value.__name__)
    return _module_recipe(value) or _torch_recipe(value) or _ctypes_recipe(value)


def is_importable(value: Any) -> bool:
    """Return whether a worker finds this function or class under its name in an installed module."""
    name = getattr(value, "__module__", None)
    try:
        return is_installed(name) and operator.attrgetter(value.__qualname__)(sys.modules[str(name)]) is value
    except (AttributeError, KeyError):
        return False


def _is_member_of_module(function: BuiltinFunctionType) -> bool:
    """Return whether to look it up in its module. pickle fails after a patch, and for pybind11."""
    module = sys.modules.get(function.__module__)
    if module is None:
        return False
    is_in_place = vars(module).get(function.__name__) is function
    return is_extension(module) if is_in_place else function.__self__ is module


def _member(module: ModuleType, name: str) -> Any:
    return getattr(module, name)


def _drops_state(kind: type) -> bool:
    """Return whether `__getstate__` may omit something that a call uses, such as compiled code."""
    method = getattr(kind, "__getstate__", None)
    is_plain = kind.__new__ is object.__new__ and kind.__reduce__ is object.__reduce__
    has_slots = any(vars(base).get("__slots__") for base in kind.__mro__)
    if type(method) is not FunctionType or not is_plain or has_slots:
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


def _source_lines(kernel: Any) -> list[str]:
    """Return the lines of a Triton kernel's file. If it has been edited since, return the kernel's own."""
    lines, start = linecache.getlines(kernel.fn.__code__.co_filename), kernel.fn.__code__.co_firstlineno - 1
    source = getattr(kernel, "raw_src", None) or getattr(kernel, "src", "").splitlines(keepends=True)
    return lines if lines[start : start + len(source)] == source else ["\n"] * start + source


def _triton_kernel(
    function: FunctionType, source_lines: list[str], options: dict[str, Any], constants: list[str]
) -> Any:
    function.__globals__.setdefault("__annotations__", {}).update(dict.fromkeys(constants, "constexpr"))
    # Triton compiles from source text, and a notebook's cell is in no file.
    name = function.__code__.co_filename
    linecache.cache[name] = sum(map(len, source_lines)), None, source_lines, name
    given = {option: value for option, value in options.items() if value}
    kernel = importlib.import_module("triton").jit(function, **given)
    # The interpreter reads the source later, when another variant's lines may be in the cache.
    kernel.raw_src = inspect.getsourcelines(function)[0]
    return kernel


def _cached_calls(function: Any) -> list[tuple[tuple[Any, ...], dict[str, Any], Any]]:
    """Return the arguments and the result of each call in a `functools` cache."""
    # The cache has no interface for this, but the garbage collector lists its contents.
    parts = gc.get_referents(function)
    parameters = function.cache_parameters()
    *_, table, _ = (part for part in parts if type(part) is dict)
    if parameters["maxsize"] is not None and table:
        # A bounded cache's table holds only links. Each key and its result are listed before the table.
        entries = parts[1 : max(index for index, part in enumerate(parts) if part is table)]
        step = len(entries) // len(table)
        table = dict(zip(entries[::step], entries[1::step], strict=True))
    return [(*_arguments_in(key, parameters["typed"]), result) for key, result in table.items()]


def _arguments_in(key: Any, is_typed: bool) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """Split a cache's key: positional arguments, a marker, keyword names and values, and maybe types."""
    parts = key if type(key) is tuple else (key,)
    marker = next((index for index, part in enumerate(parts) if type(part) is object), None)
    if marker is None:
        return parts[: len(parts) // 2] if is_typed else parts, {}
    keyword_count = (len(parts) - 2 * marker - 1) // 3 if is_typed else (len(parts) - marker - 1) // 2
    end = marker + 1 + 2 * keyword_count
    return parts[:marker], dict(zip(parts[marker + 1 : end : 2], parts[marker + 2 : end : 2], strict=True))


def _empty_cache(parameters: dict[str, Any]) -> Any:
    def compute(*arguments: Any, **keywords: Any) -> Any:
        return cached.__wrapped__(*arguments, **keywords)

    cached = functools.lru_cache(**parameters)(compute)
    return cached


def _fill_cache(cached: Any, state: tuple[dict[str, Any], list[Any]]) -> None:
    attributes, calls = state
    for arguments, keywords, result in calls:
        cached.__wrapped__ = lambda *_, _result=result, **__: _result
        cached(*arguments, **keywords)
    vars(cached).update(attributes)


def _module_recipe(value: Any) -> Recipe | None:
    if not is_module(value):
        return None
    name = vars(value).get("__name__", "")
    if is_extension(value) and not (sys.modules.get(name) is value and file_of(value).startswith(INSTALLED)):
        return _load_extension, (name, file_of(value))
    if sys.modules.get(name) is value:
        return (importlib.import_module, (name,)) if is_installed(name) else None
    return (_member_of_torch, (name,)) if name.startswith("torch.") else None


def _load_extension(name: str, file: str) -> ModuleType:
    """Load an extension from its file, since an import cannot find what `cpp_extension.load` builds."""
    if file_of(sys.modules.get(name)) != file:
        loader = ExtensionFileLoader(name, file)
        sys.modules[name] = importlib.util.module_from_spec(ModuleSpec(name, loader, origin=file))
        sys.modules[name].__file__ = file
        loader.exec_module(sys.modules[name])
    return sys.modules[name]


def _torch_recipe(value: Any) -> Recipe | None:
    kind = type(value)
    if issubclass(kind, torch._ops.OpOverload | torch._ops.OpOverloadPacket):
        return _member_of_torch, (f"torch.ops.{value}",)
    if kind is CustomOpDef:
        definition = value._namespace, value._name, value._schema, value._init_fn
        return _custom_op, definition, (value._backend_fns, value._abstract_fn), None, None, _fill_custom_op
    if kind is FunctionType and "_torchdynamo_orig_callable" in vars(value):
        # torch.compile's decorator is in the closure. It holds the backend and the options.
        for cell in value.__closure__ or ():
            if type(cell.cell_contents).__name__ == "OptimizeContext":
                return _decorate, (cell.cell_contents, vars(value)["_torchdynamo_orig_callable"])
    return None


def _decorate(decorator: Callable[[Any], Any], function: Any) -> Any:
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


def _ctypes_recipe(value: Any) -> Recipe | None:
    kind = type(value)
    if issubclass(kind, ctypes.CDLL):
        functions = {name: member for name, member in vars(value).items() if not name.startswith("_")}
        return kind, (path_of(value),), functions
    if issubclass(kind, _ctypes.CFuncPtr) and "__name__" in vars(value):
        state = value.argtypes, value.restype, value.errcheck
        return operator.getitem, (value._objects["0"], value.__name__), state, None, None, _set_signature
    if not issubclass(kind, type):
        return None
    if issubclass(value, ctypes.c_void_p) and hasattr(value, "_dtype_"):
        return np.ctypeslib.ndpointer, (value._dtype_, value._ndim_, value._shape_, value._flags_)
    if issubclass(value, ctypes._Pointer) and hasattr(value, "_type_"):
        return ctypes.POINTER, (value._type_,)
    if issubclass(value, ctypes.Array) and hasattr(value, "_type_"):
        return operator.mul, (value._type_, value._length_)
    return None


def _set_signature(function: Any, state: tuple[Any, Any, Any]) -> None:
    function.argtypes, function.restype, check = state
    if check:
        function.errcheck = check
