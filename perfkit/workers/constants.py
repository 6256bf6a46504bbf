"""Giving the modules that a worker imports the constants that they have in the caller.

After `config.TILE = 128` in a notebook, a fresh import of `config` would time another kernel.
"""

import copy
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec, SourceFileLoader
from pathlib import PosixPath
from types import ModuleType
from typing import Any

import numpy as np
import torch

from perfkit.workers.sources import source_of

Constants = dict[str, Any]

SCALARS = (type(None), bool, int, float, complex, str)
# Anything longer or deeper is data rather than a setting, and would be sent with every tiling.
MAX_ITEMS, MAX_DEPTH = 1000, 3

adopted: dict[str, Constants] = {}
"""In a worker, the caller's constants for each module."""


def constants_of(module: ModuleType, has_env: bool = False) -> Constants:
    """Those that a fresh import may not give. With an `env`, only those that its variables cannot affect.

    Private names and flags such as `is_loaded` record what this process has done, which a worker has not.
    Old constants must not meet new code, so a module whose file was edited gives none.
    """
    if not (source := source_of(module)):
        return {}
    return {
        name: value
        for name, value in vars(module).items()
        if name[:1] != "_" and not (name in source.flags and value is True) and _is_setting(value)
        if (repr(value) != repr(source.literals[name]) if name in source.literals else not has_env)
    }


def adopt(modules: dict[str, Constants]) -> None:
    for name, constants in modules.items():
        # Setting them again would empty a cache that a kernel has filled here.
        if name in sys.modules and _differs(name, constants):
            vars(sys.modules[name]).update(copy.deepcopy(constants))
        adopted[name] = constants
    if not is_worker():
        sys.meta_path.insert(0, _Finder)


def is_worker() -> bool:
    return _Finder in sys.meta_path


def holds_others(modules: dict[str, Constants]) -> bool:
    """Whether this process has run a module with other constants. What it derived from them would stay."""
    return any(name in sys.modules and _differs(name, constants) for name, constants in modules.items())


def forget_unused() -> None:
    """Between sweeps, or loading the next kernel would import a module with the last one's constants."""
    for name in adopted.keys() - sys.modules.keys():
        del adopted[name]


def _differs(name: str, constants: Constants) -> bool:
    return repr(adopted.get(name, {})) != repr(constants)


def _is_setting(value: Any, depth: int = 0) -> bool:
    if type(value) not in (tuple, list, set, dict):
        return type(value) in (*SCALARS, PosixPath, torch.dtype) or issubclass(type(value), np.generic)
    if depth == MAX_DEPTH or len(value) > MAX_ITEMS:
        return False
    parts = [*value, *value.values()] if isinstance(value, dict) else value
    return all(_is_setting(part, depth + 1) for part in parts)


class _Finder:
    """For a module that is imported later, such as inside the kernel."""

    @staticmethod
    def find_spec(name: str, path: Sequence[str] | None, target: Any = None) -> ModuleSpec | None:
        if not adopted.get(name):
            return None
        others = [finder for finder in sys.meta_path if finder is not _Finder]
        spec = next(filter(None, (finder.find_spec(name, path, target) for finder in others)), None)
        if spec and isinstance(spec.loader, SourceFileLoader):
            spec.loader = _Loader(name, spec.loader.path)
        return spec


class _Loader(SourceFileLoader):
    def exec_module(self, module: ModuleType) -> None:
        super().exec_module(module)
        vars(module).update(copy.deepcopy(adopted[self.name]))
