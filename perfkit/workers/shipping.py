"""Sending a request to a worker process, with any kernel that a notebook has registered.

These bytes only pass between a caller and its own workers. None is stored.
"""

import functools
import importlib
import io
import linecache
import operator
import pickle
import sys
import threading
from collections.abc import Callable, Sequence
from types import FunctionType, ModuleType
from typing import Any

import cloudpickle
import torch

from perfkit.kernels import Kernel
from perfkit.workers.constants import Constants, adopt, constants_of
from perfkit.workers.identity import (
    compiler_of,
    is_installed,
    jit_source,
    modules_named_by,
    torch_operator_name,
    users_modules,
)

_CACHED_FUNCTION = type(functools.cache(len))
# cloudpickle's list of modules to copy is global.
_ONE_AT_A_TIME = threading.Lock()


def pack(request: Sequence[Any], has_env: bool = False) -> bytes:
    """A kernel's own module is copied as it is now, so that the worker runs what the caller would.

    One that holds something that cannot be copied, such as a C library, is imported by the worker. So is
    every module for a variant with an `env`, since it may read the variables as it loads. The modules that
    the worker imports get the caller's constants.
    """
    parts = [part for item in request if isinstance(item, Kernel) for part in (item.function, item.tiling)]
    homes = {getattr(getattr(part, "func", part), "__module__", "__main__") for part in parts} - {"__main__"}
    homes |= {module.__name__ for part in parts for module in modules_named_by(getattr(part, "func", part))}
    own = [sys.modules[home] for home in homes if home in sys.modules and not is_installed(home)]
    modules = [] if has_env else own
    message = users_constants(has_env) if parts else {}, request
    try:
        return _dumps(message, modules)
    except (pickle.PicklingError, AttributeError, TypeError, ValueError, RuntimeError):
        return _dumps(message, [])


def unpack(message: bytes) -> Sequence[Any]:
    constants, request = pickle.loads(message)
    adopt(constants)
    return request


def users_constants(has_env: bool) -> dict[str, Constants]:
    return {name: constants_of(module, has_env) for name, module in users_modules().items()}


def _dumps(message: Any, copied: Sequence[ModuleType]) -> bytes:
    with _ONE_AT_A_TIME, io.BytesIO() as stream:
        added = [
            module for module in copied if module.__name__ not in cloudpickle.list_registry_pickle_by_value()
        ]
        try:
            for module in added:
                cloudpickle.register_pickle_by_value(module)
            _Pickler(stream).dump(message)
        finally:
            for module in added:
                cloudpickle.unregister_pickle_by_value(module)
        return stream.getvalue()


class _Pickler(cloudpickle.Pickler):
    """Adds things that kernels in notebooks are often made of, and cloudpickle cannot copy."""

    def reducer_override(self, value: Any) -> Any:
        if type(value) is torch.Tensor:
            # Pickled directly, the newer dtypes such as float8 do not load.
            torch.save(value, stream := io.BytesIO())
            return _tensor, (stream.getvalue(),)
        if function := jit_source(value):
            options = getattr(value, "do_not_specialize", None) or None
            return _triton_kernel, (function, linecache.getlines(function.__code__.co_filename), options)
        if compiler := compiler_of(value):
            return operator.call, (compiler, value._torchdynamo_orig_callable)
        if name := torch_operator_name(value):
            return _torch_operator, (name,)
        if isinstance(value, _CACHED_FUNCTION) and not is_installed(value.__module__):
            return _cached, (value.__wrapped__, value.cache_parameters())
        return super().reducer_override(value)


def _triton_kernel(function: FunctionType, source_lines: list[str], do_not_specialize: Any) -> Any:
    # Triton compiles from source text, and a notebook's cell is in no file.
    name = function.__code__.co_filename
    linecache.cache[name] = sum(map(len, source_lines)), None, source_lines, name
    return importlib.import_module("triton").jit(function, do_not_specialize=do_not_specialize)


def _tensor(saved: bytes) -> torch.Tensor:
    return torch.load(io.BytesIO(saved), weights_only=False)


def _torch_operator(name: str) -> Any:
    return operator.attrgetter(name)(torch.ops)


def _cached(function: Callable[..., Any], parameters: dict[str, Any]) -> Any:
    return functools.lru_cache(**parameters)(function)
