"""The worker's side: a copy of the caller's state, which applies only while its variant runs."""

import contextlib
import ctypes
import functools
import os
import pickle
import sys
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any, TypeVar

import torch
from numba.core.dispatcher import Dispatcher

from perfkit.snapshot import torch_operators
from perfkit.snapshot.contents import Snapshot
from perfkit.snapshot.imports import fresh_globals, import_users_modules, imported_value
from perfkit.snapshot.libraries import (
    GlobalLibraries,
    LibraryVariables,
    is_users_library,
    loaded_libraries,
    path_of,
)
from perfkit.snapshot.origins import is_installed
from perfkit.snapshot.pickling import module_for
from perfkit.snapshot.placeholders import ModuleNeeded, NotCopied
from perfkit.snapshot.shared import Attributes, ModuleValues, ProcessSettings, SharedState
from perfkit.snapshot.survey import GlobalKey, Survey
from perfkit.snapshot.switching import Switch
from perfkit.snapshot.torch_settings import TorchSettings

Result = TypeVar("Result")

_active: list["Copy"] = []


class Context:
    """A value, and the settings for its calls. Settings that a call changes are restored after it."""

    def __init__(self, value: Any) -> None:
        self.value = value
        self.has_globals = False
        self._switches = {state.name: Switch(state) for state in (ProcessSettings(), TorchSettings())}

    @contextlib.contextmanager
    def active(self) -> Iterator[None]:
        self._enter()
        try:
            yield
        finally:
            self._leave()

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """Leave `active` for a while, so that the variant's state does not affect perfkit's work."""
        self._leave()
        try:
            yield
        finally:
            self._enter()

    def run(self, function: Callable[..., Result], /, *arguments: Any) -> Result:
        with self.active():
            return function(*arguments)

    def call(self, kernel: Callable[..., Any], /, **inputs: Any) -> Any:
        """Call the kernel. A `Copy` also checks, after its first call, that its state is the caller's."""
        with self.active():
            return kernel(**inputs)

    def settle(self) -> None:
        """Stop watching the installed modules that the first calls did not change."""

    def _enter(self) -> None:
        for switch in self._switches.values():
            switch.require_unchanged()
        for switch in self._switches.values():
            switch.enter()

    def _leave(self) -> None:
        for switch in reversed(self._switches.values()):
            switch.leave()


class Copy(Context):
    """A loaded snapshot. Its modules' globals and its `sys.modules` entries are swapped in and out."""

    def __init__(self, snapshot: Snapshot) -> None:
        super().__init__(None)
        _install_hooks()
        self.has_globals = bool(snapshot.namespaces)
        self._snapshot = snapshot
        self._is_verified = False
        self._uses_libraries = snapshot.uses_libraries
        self._opened_libraries: set[Any] = set()
        self._globals: dict[ModuleType, dict[str, Any]] = {}
        self._modules: dict[str, ModuleType | None] = {}
        self._late_imports: set[str] = set()
        self._operator_count = 0
        with self.active():
            os.environ.update(snapshot.variables)
            self._import()
        self._globals = {module_for(key): dict(vars(module_for(key))) for key in snapshot.namespaces}
        self._modules = {name: module_for(name) for name in snapshot.modules}
        if "__main__" in snapshot.namespaces:
            self._modules["__main__"] = module_for("__main__")
        with self.active():
            self._load()

    def call(self, kernel: Callable[..., Any], /, **inputs: Any) -> Any:
        with self.active():
            result = kernel(**inputs)
            if not self._is_verified:
                self._verify()
            return result

    def settle(self) -> None:
        for switch in self._switches.values():
            switch.is_watching = not isinstance(switch.state, ModuleValues)

    def note_import(self, name: str) -> None:
        if name in self._snapshot.files:
            raise ModuleNeeded(name)
        if not self._late_imports:
            self._operator_count = len(torch._C._dispatch_get_all_op_names())
        self._late_imports.add(name)

    def note_library(self, library: ctypes.CDLL, mode: int | None) -> None:
        if library._name and library._name not in self._opened_libraries:
            self._opened_libraries.add(library._name)
            if is_users_library(path := str(path_of(library))):
                self._uses_libraries = True
                if mode and mode & ctypes.RTLD_GLOBAL and path not in GlobalLibraries.paths:
                    GlobalLibraries.paths.append(path)
            self._watch_libraries()

    def _import(self) -> None:
        """Import the modules that hold something which cannot be copied, or that register an operator."""
        snapshot = self._snapshot
        _active.pop()
        try:
            import_users_modules(snapshot.imports, snapshot.files)
            self._uses_libraries |= torch_operators.load(snapshot.operators, snapshot.modules, snapshot.files)
        finally:
            _active.append(self)
        for (module, name), expected in snapshot.code_digests.items():
            code = getattr(fresh_globals.get(module, {}).get(name), "__code__", None)
            if code and Survey(with_caches=False).digest_of(code)[0] != expected:
                raise NotCopied(f"a worker must import {module}, whose {name} was edited. Reload it first")

    def _load(self) -> None:
        if self._snapshot.assigns_globals:
            # Numba would reuse what it compiled with another variant's globals.
            Dispatcher._memo.clear()  # type: ignore[attr-defined]
        # Loading an object may import the module of its code, of which only a part was copied.
        partly_copied = (set(self._snapshot.namespaces) & self._snapshot.files.keys()) - sys.modules.keys()
        sys.modules.update({name: module_for(name) for name in partly_copied})
        try:
            _, self.value, owners, patches, settings = pickle.loads(self._snapshot.pickled)
        finally:
            for name in partly_copied:
                del sys.modules[name]
        attributes = [
            (owner, name)
            for owner in owners
            for name in (self._snapshot.names & vars(owner).keys()) | self._snapshot.assigned_names
        ]
        self._watch(Attributes([*attributes, *patches]), {})
        for (owner, name), value in patches.items():
            setattr(owner, name, value)
        self._switches[TorchSettings.name].apply_callers_values(settings)
        self._watch(torch_operators.Overrides(), {})
        self._watch(GlobalLibraries(), {})
        self._watch_modules()
        self._watch_libraries()
        self._unequal = self._unequal_imports()

    def _unequal_imports(self) -> set[GlobalKey]:
        survey = Survey(self._snapshot.with_caches)
        return {
            key
            for key, (expected, _) in self._snapshot.must_be_equal.items()
            if survey.digest_of(imported_value(*key))[0] != expected
        }

    def _watch(self, state: SharedState, callers_values: dict[str, Any]) -> None:
        switch = Switch(state)
        switch.require_unchanged()
        switch.enter()
        self._switches[state.name] = switch
        switch.apply_callers_values(callers_values)

    def _watch_modules(self) -> None:
        for name, values in self._snapshot.module_values.items():
            if name in sys.modules and name not in self._switches:
                self._watch(ModuleValues(name), values)

    def _watch_libraries(self) -> None:
        if not (self._uses_libraries or self._snapshot.module_values):
            return
        for path in loaded_libraries():
            if path in self._snapshot.replaced_libraries:
                advice = "Restart the notebook, or give the new build another name"
                raise NotCopied(f"{path} was rebuilt, and the caller still runs the old build. {advice}")
            if self._uses_libraries and is_users_library(path) and path not in self._switches:
                self._watch(LibraryVariables(path), self._snapshot.library_values.get(path, {}))

    def _verify(self) -> None:
        """Raise if the state is not the caller's. The first call must be over, since it may load more."""
        self._watch_modules()
        self._watch_libraries()
        if self._unequal and (still_unequal := self._unequal & self._unequal_imports()):
            _, reason = self._snapshot.must_be_equal[min(still_unequal)]
            raise NotCopied(reason)
        torch_operators.require_kernels(self._snapshot.operators)
        for switch in self._switches.values():
            switch.require_callers_values()
        self._is_verified = True

    def _enter(self) -> None:
        super()._enter()
        self._swap()
        _active.append(self)

    def _leave(self) -> None:
        _active.pop()
        # A module that the caller has not loaded is imported again for each variant, unless it registers an
        # operator, which can be done only once.
        if self._late_imports and self._operator_count == len(torch._C._dispatch_get_all_op_names()):
            imported = self._late_imports - self._snapshot.module_values.keys()
            self._modules |= {name: None for name in imported if not is_installed(name)}
        self._late_imports.clear()
        self._swap()
        super()._leave()

    def _swap(self) -> None:
        for module, contents in self._globals.items():
            namespace = vars(module)
            self._globals[module] = dict(namespace)
            namespace.update(contents)
            for name in namespace.keys() - contents.keys():
                del namespace[name]
        for name, replacement in self._modules.items():
            self._modules[name] = sys.modules.pop(name, None)
            if replacement is not None:
                sys.modules[name] = replacement


class _ImportWatcher:
    @staticmethod
    def find_spec(name: str, path: Any = None, target: Any = None) -> None:
        if _active:
            _active[-1].note_import(name)


@functools.cache
def _install_hooks() -> None:
    """Tell the active copy about each import, and about each library that its kernel opens."""
    open_library = ctypes.CDLL.__init__

    @functools.wraps(open_library)
    def open_and_report(library: ctypes.CDLL, name: Any, mode: int = 0, *rest: Any, **options: Any) -> None:
        open_library(library, name, mode, *rest, **options)
        if _active:
            _active[-1].note_library(library, mode)

    ctypes.CDLL.__init__ = open_and_report  # type: ignore[method-assign, assignment]
    sys.meta_path.insert(0, _ImportWatcher)
