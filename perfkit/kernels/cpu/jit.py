"""Numba's `njit`, with a disk cache that notices an edit of anything that a kernel uses.

`njit(cache=True)` notices an edit only in the kernel's own file, and raises if no folder can be written.
"""

import hashlib
from collections.abc import Callable, Iterator
from contextlib import suppress
from types import CodeType, FunctionType, ModuleType
from typing import Any

import numpy as np
from numba import njit, types
from numba.core.caching import FunctionCache, IndexDataCacheFile

_FIRST_DIGESTS: dict[FunctionType, str] = {}


def cached_njit(**options: Any) -> Callable[[Any], Any]:
    """Work like `njit(cache=True, **options)`. If no folder can be written, compile in each process."""

    def decorate(function: Any) -> Any:
        kernel = njit(no_cfunc_wrapper=True, **options)(function)
        # Numba would compile a function again for each constant that another kernel passes to it.
        template_for = kernel.get_call_template
        kernel.get_call_template = lambda args, kws: template_for(tuple(map(types.unliteral, args)), kws)
        with suppress(RuntimeError, OSError):
            kernel._cache = _DigestCache(function, options)
        return kernel

    return decorate


class _DigestCache(FunctionCache):
    """Has a hash of the loaded code in its file names, so that different code never shares a file."""

    def __init__(self, function: FunctionType, options: dict[str, Any]) -> None:
        super().__init__(function)
        self._options = options

    def load_overload(self, signature: Any, context: Any) -> Any:
        # Numba calls this just before it compiles, which is also when it reads the kernel's globals.
        digest = _hash(repr(self._options), _digest(self._py_func, ()))
        self._cache_file = IndexDataCacheFile(self.cache_path, f"{self._impl.filename_base}-{digest}", digest)
        with suppress(OSError):
            return super().load_overload(signature, context)
        return None

    def save_overload(self, signature: Any, compiled: Any) -> None:
        with suppress(OSError):
            super().save_overload(signature, compiled)


def _digest(function: FunctionType, callers: tuple[FunctionType, ...]) -> str:
    """Hash a function's code, with the constants and the functions that it uses."""
    if function in callers:
        return function.__name__
    codes = list(_nested_codes(function.__code__))
    names = [name for code in codes for name in code.co_names]

    def describe(value: Any) -> str:
        if hasattr(value, "py_func"):
            return describe(value.py_func) + repr(value.targetoptions)
        if hasattr(value, "_defn"):  # An intrinsic.
            return describe(value._defn)
        if isinstance(value, FunctionType):
            return _digest(value, (*callers, function)) if _in_perfkit(value.__module__) else value.__name__
        if isinstance(value, type) and _in_perfkit(value.__module__):
            return describe(
                tuple(member for member in vars(value).values() if isinstance(member, FunctionType))
            )
        if isinstance(value, ModuleType):
            return describe(_values(vars(value), names)) if _in_perfkit(value.__name__) else value.__name__
        if isinstance(value, CodeType):
            return _hash(value.co_code.hex(), describe((value.co_consts, value.co_names, value.co_varnames)))
        if isinstance(value, np.ndarray | np.generic):
            return _hash(str(value.dtype), str(value.shape), value.tobytes().hex())
        return _hash(*map(describe, value)) if isinstance(value, tuple) else repr(value)

    cells = tuple(cell.cell_contents for cell in function.__closure__ or ())
    digest = describe((function.__code__, function.__defaults__, cells, _values(function.__globals__, names)))
    # After a reload, Numba still links code that it compiled earlier. The first digest is included so that
    # a new process does not load such a mix of old and new code.
    return _hash(_FIRST_DIGESTS.setdefault(function, digest), digest)


def _nested_codes(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _nested_codes(constant)


def _values(namespace: dict[str, Any], names: list[str]) -> tuple[Any, ...]:
    return tuple(namespace[name] for name in names if name in namespace)


def _in_perfkit(module: str) -> bool:
    return module.partition(".")[0] == "perfkit"


def _hash(*parts: str) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:16]
