"""Giving the modules that a worker imports the constants that they have in the caller.

After `config.TILE = 128` in a notebook, a fresh import of `config` would time another kernel.
"""

import copy
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec, SourceFileLoader
from types import ModuleType
from typing import Any

Constants = dict[str, Any]

SCALARS = (type(None), bool, int, float, complex, str)
# Anything longer or deeper is data rather than a setting, and would be sent with every tiling.
MAX_ITEMS, MAX_DEPTH = 1000, 3

_adopted: dict[str, Constants] = {}


def constants_of(module: ModuleType) -> Constants:
    """A private name is left out: it often records what this process has loaded, which a worker has not."""
    return {name: value for name, value in vars(module).items() if name[:1] != "_" and _is_setting(value)}


def adopted(module_name: str) -> Constants:
    return _adopted.get(module_name, {})


def adopt(modules: dict[str, Constants]) -> None:
    """Set only what the caller has changed since last time, so that a cache here is not emptied again."""
    for module_name, constants in modules.items():
        before, _adopted[module_name] = adopted(module_name), constants
        changed = {name for name, value in constants.items() if repr(before.get(name, ...)) != repr(value)}
        if module_name in sys.modules:
            vars(sys.modules[module_name]).update({name: copy.deepcopy(constants[name]) for name in changed})
    if _Finder not in sys.meta_path:
        sys.meta_path.insert(0, _Finder)


def _is_setting(value: Any, depth: int = 0) -> bool:
    if type(value) not in (tuple, list, set, dict):
        return type(value) in SCALARS
    if depth == MAX_DEPTH or len(value) > MAX_ITEMS:
        return False
    parts = [*value, *value.values()] if isinstance(value, dict) else value
    return all(_is_setting(part, depth + 1) for part in parts)


class _Finder:
    """For a module that is imported later, such as inside the kernel."""

    @staticmethod
    def find_spec(name: str, path: Sequence[str] | None, target: Any = None) -> ModuleSpec | None:
        others = [finder for finder in sys.meta_path if finder is not _Finder and name in _adopted]
        spec = next(filter(None, (finder.find_spec(name, path, target) for finder in others)), None)
        if spec and isinstance(spec.loader, SourceFileLoader):
            spec.loader = _Loader(name, spec.loader.path)
        return spec


class _Loader(SourceFileLoader):
    def exec_module(self, module: ModuleType) -> None:
        super().exec_module(module)
        vars(module).update(copy.deepcopy(adopted(self.name)))
