"""The worker's side: a copy of the caller's state, which is in place only while its variant runs."""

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
from perfkit.snapshot.libraries import LibraryVariables, is_users_library, loaded_libraries, path_of
from perfkit.snapshot.origins import is_installed
from perfkit.snapshot.pickling import module_for
from perfkit.snapshot.placeholders import ModuleNeeded, NotCopied
from perfkit.snapshot.shared import Attributes, ModuleValues, ProcessSettings, SharedState
from perfkit.snapshot.survey import Place, Survey
from perfkit.snapshot.switching import Switch
from perfkit.snapshot.torch_settings import TorchSettings

Result = TypeVar("Result")

_active: list["Copy"] = []


class Context:
    """A value, and the settings that its calls run under. What they change is undone after each."""

    def __init__(self, value: Any) -> None:
        self.value, self.has_globals = value, False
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
        """Inside `active`: for perfkit's own work, which the variant's state must not affect."""
        self._leave()
        try:
            yield
        finally:
            self._enter()

    def run(self, function: Callable[..., Result], /, *arguments: Any) -> Result:
        with self.active():
            return function(*arguments)

    def call(self, kernel: Callable[..., Any], /, **inputs: Any) -> Any:
        """Call the kernel. A copy's first call also shows whether it matches the caller's state."""
        with self.active():
            return kernel(**inputs)

    def settle(self) -> None:
        """After the first calls, stop watching installed modules that they left alone."""

    def _enter(self) -> None:
        for switch in self._switches.values():
            switch.require_intact()
        for switch in self._switches.values():
            switch.enter()

    def _leave(self) -> None:
        for switch in reversed(self._switches.values()):
            switch.leave()


class Copy(Context):
    """A snapshot, loaded. Its modules' globals and its `sys.modules` entries are swapped in and out."""

    def __init__(self, snapshot: Snapshot) -> None:
        super().__init__(None)
        _install_hooks()
        self._snapshot, self._is_verified = snapshot, False
        self.has_globals, self._uses_libraries = bool(snapshot.namespaces), snapshot.uses_libraries
        self._opened: set[Any] = set()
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

    def note_library(self, library: ctypes.CDLL) -> None:
        if library._name and library._name not in self._opened:
            self._opened.add(library._name)
            self._uses_libraries |= is_users_library(str(path_of(library)))
            self._watch_libraries()

    def _import(self) -> None:
        """Run the modules that hold something which cannot be copied, or that register an operator."""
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
        partial = {
            key for key in self._snapshot.namespaces if key in self._snapshot.files
        } - sys.modules.keys()
        sys.modules.update({name: module_for(name) for name in partial})
        try:
            _, self.value, owners, patches, settings = pickle.loads(self._snapshot.pickled)
        finally:
            for name in partial:
                del sys.modules[name]
        names, assigned = self._snapshot.names, self._snapshot.assigned_names
        places = [(owner, name) for owner in owners for name in (names & vars(owner).keys()) | assigned]
        self._watch(Attributes([*places, *patches]), {})
        for (owner, name), value in patches.items():
            setattr(owner, name, value)
        self._switches[TorchSettings.name].take(settings)
        self._watch(torch_operators.Overrides(), {})
        self._watch_modules()
        self._watch_libraries()
        self._unequal = self._unequal_imports()

    def _unequal_imports(self) -> set[Place]:
        survey = Survey(self._snapshot.with_caches)
        return {
            place
            for place, (expected, _) in self._snapshot.must_be_equal.items()
            if survey.digest_of(imported_value(*place))[0] != expected
        }

    def _watch(self, state: SharedState, callers_values: dict[str, Any]) -> None:
        switch = Switch(state)
        switch.require_intact()
        switch.enter()
        self._switches[state.name] = switch
        switch.take(callers_values)

    def _watch_modules(self) -> None:
        for name, values in self._snapshot.module_values.items():
            if name in sys.modules and name not in self._switches:
                self._watch(ModuleValues(name), values)

    def _watch_libraries(self) -> None:
        for path in loaded_libraries() if self._uses_libraries or self._snapshot.module_values else ():
            if path in self._snapshot.replaced_libraries:
                advice = "Restart the notebook, or give the new build another name"
                raise NotCopied(f"{path} was rebuilt, and the caller still runs the old build. {advice}")
            if self._uses_libraries and is_users_library(path) and path not in self._switches:
                self._watch(LibraryVariables(path), self._snapshot.library_values.get(path, {}))

    def _verify(self) -> None:
        """After the first call, which has loaded and set up what the kernel needs."""
        self._watch_modules()
        self._watch_libraries()
        if self._unequal and (places := self._unequal & self._unequal_imports()):
            raise NotCopied(self._snapshot.must_be_equal[min(places)][1])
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
        # A module that the caller has not loaded is imported again for each variant. One that registers an
        # operator can run only once.
        if self._late_imports and self._operator_count == len(torch._C._dispatch_get_all_op_names()):
            users = self._late_imports - self._snapshot.module_values.keys()
            self._modules |= {name: None for name in users if not is_installed(name)}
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
    def opening(library: ctypes.CDLL, *arguments: Any, **options: Any) -> None:
        open_library(library, *arguments, **options)
        if _active:
            _active[-1].note_library(library)

    ctypes.CDLL.__init__ = opening  # type: ignore[method-assign, assignment]
    sys.meta_path.insert(0, _ImportWatcher)
