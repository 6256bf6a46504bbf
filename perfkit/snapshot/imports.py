"""Importing the user's modules in a worker, for what cannot be copied from the caller."""

import importlib
import importlib.util
import random
import sys
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from importlib.machinery import ModuleSpec, SourceFileLoader
from types import ModuleType
from typing import Any

import numpy as np
import torch

from perfkit.snapshot.origins import users_modules
from perfkit.snapshot.pickling import module_for
from perfkit.snapshot.placeholders import Missing
from perfkit.snapshot.shared import ModuleValues
from perfkit.snapshot.survey import GlobalKey, Survey
from perfkit.snapshot.torch_settings import TorchSettings

fresh_globals: dict[str, dict[str, Any]] = {}
"""For each module of the user's that this process has imported, its globals just after the import."""
_imported: dict[str, ModuleType] = {}


@dataclass
class Imported:
    """The state of a process after it imports some modules. `Survey.checksums_of` gives `checksums`."""

    checksums: dict[GlobalKey, list[int]]
    values: dict[str, dict[str, Any]]
    settings: dict[str, Any]


def import_users_modules(names: Collection[str], files: Mapping[str, str]) -> None:
    """Import each module once. `files` has the caller's file for each of its modules."""
    if set(names) <= fresh_globals.keys():
        return
    loaded_before = users_modules()
    finder = _Finder(files)
    sys.modules.update(_imported)
    sys.meta_path.insert(0, finder)
    try:
        for name in names:
            importlib.import_module(name)
    finally:
        sys.meta_path.remove(finder)
        # Remove them from sys.modules, because each variant must import its own copy.
        for name in (users_modules().keys() - loaded_before.keys()) & (files.keys() | _imported.keys()):
            _imported[name] = sys.modules.pop(name)
            fresh_globals.setdefault(name, dict(vars(_imported[name])))


def imported_value(key: str, name: str) -> Any:
    """Return a global of an imported module, or a placeholder if it has none of that name."""
    if name not in fresh_globals[key]:
        return Missing(f"a new import of {key} has no {name}")
    return fresh_globals[key][name]


def describe_imports(
    users: Collection[str], third_party: Collection[str], files: Mapping[str, str]
) -> Imported:
    """Import these modules and return their state. The worker must not be used afterwards."""
    settings = TorchSettings().read()
    # With equal seeds, random weights differ between two imports only if the variables change them.
    for seed in (random.seed, np.random.seed, torch.manual_seed):
        seed(0)
    import_users_modules(users, files)
    for package in {name.partition(".")[0] for name in third_party}:
        importlib.import_module(package)
    sys.modules.update(_imported)
    survey = Survey(with_caches=False)
    checksums = {
        (module, name): survey.checksums_of(value)
        for module in users
        for name, value in fresh_globals[module].items()
        if not name.startswith("__")
    }
    values = {name: ModuleValues(name).read() for name in third_party if name in sys.modules}
    return Imported(checksums, values, settings)


class _Finder:
    """Loads the caller's file into the module object that copies use, so both see the same globals."""

    def __init__(self, files: Mapping[str, str]) -> None:
        self._files = files

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        file = self._files.get(name, "")
        if not file.endswith(".py"):
            return None
        return importlib.util.spec_from_file_location(name, file, loader=_Loader(name, file))


class _Loader(SourceFileLoader):
    def create_module(self, spec: ModuleSpec) -> ModuleType:
        return module_for(spec.name)

    def get_code(self, fullname: str) -> Any:
        # Ignore the .pyc, because Python misses an edit within the same second that keeps the file's size.
        return self.source_to_code(self.get_data(self.path), self.path)
