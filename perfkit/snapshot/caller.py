"""The state that all variants share in the caller's process."""

from collections.abc import Collection, Iterator
from typing import Any

import torch

from perfkit.snapshot.libraries import LibraryVariables, loaded_libraries
from perfkit.snapshot.origins import (
    file_of,
    users_modules,
)
from perfkit.snapshot.patches import Patch, patches_in
from perfkit.snapshot.shared import ModuleValues
from perfkit.snapshot.torch_settings import THREADS, TorchSettings


class Caller:
    """Make one for each sweep, in the calling thread, since each thread has its own torch settings."""

    def __init__(self) -> None:
        self.settings = TorchSettings().read()
        # A worker gets these when it starts, since they belong to its machine.
        self.threads = self.settings.pop(THREADS), torch.get_num_interop_threads()
        self.modules, self.libraries = users_modules(), loaded_libraries()
        self.files = {name: file_of(module) for name, module in self.modules.items() if name != "__main__"}
        self._patches: dict[str, list[Patch]] = {}
        self._values: dict[str, dict[str, Any]] = {}

    def patches(self, packages: Collection[str]) -> Iterator[Patch]:
        for package in sorted(packages):
            if package not in self._patches:
                self._patches[package] = list(patches_in(package))
            yield from self._patches[package]

    def values(self, name: str) -> dict[str, Any]:
        """Of a third party's module, or of a library by its path."""
        if name not in self._values:
            self._values[name] = (LibraryVariables if name in self.libraries else ModuleValues)(name).read()
        return self._values[name]
