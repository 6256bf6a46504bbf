"""The state that all variants share in the caller's process."""

from collections.abc import Collection, Iterator
from typing import Any

import torch

from perfkit.snapshot.libraries import LibraryVariables, loaded_libraries
from perfkit.snapshot.origins import file_of, users_modules
from perfkit.snapshot.patches import Patch, patches_in
from perfkit.snapshot.shared import ModuleValues
from perfkit.snapshot.torch_settings import THREADS, TorchSettings


class Caller:
    """Create one for each sweep, in the calling thread, because torch's settings differ by thread."""

    def __init__(self) -> None:
        self.settings = TorchSettings().read()
        # Thread counts depend on the machine, so a worker gets them at its start and not in a snapshot.
        self.threads = self.settings.pop(THREADS), torch.get_num_interop_threads()
        self.modules = users_modules()
        self.libraries = loaded_libraries()
        self.files = {name: file_of(module) for name, module in self.modules.items() if name != "__main__"}
        self._patches: dict[str, list[Patch]] = {}
        self._values: dict[str, dict[str, Any]] = {}

    def patches(self, packages: Collection[str]) -> Iterator[Patch]:
        for package in sorted(packages):
            if package not in self._patches:
                self._patches[package] = list(patches_in(package))
            yield from self._patches[package]

    def values(self, name: str) -> dict[str, Any]:
        """Return the globals of a third-party module, or the variables of the C library at this path."""
        if name not in self._values:
            state = LibraryVariables(name) if name in self.libraries else ModuleValues(name)
            self._values[name] = state.read()
        return self._values[name]
