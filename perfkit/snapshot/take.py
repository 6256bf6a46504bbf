"""The caller's side: a snapshot of a value, with all the code and settings that it runs with."""

import io
import os
import re
import sys
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from types import FunctionType
from typing import Any, NamedTuple

from perfkit.plain import digest
from perfkit.snapshot import torch_operators
from perfkit.snapshot.imports import Imported, imported_value
from perfkit.snapshot.libraries import LibraryVariables, is_users_library, loaded_libraries
from perfkit.snapshot.objects import Recipe
from perfkit.snapshot.origins import (
    file_of,
    is_installed,
    is_module,
    is_third_party,
    package_of,
    users_modules,
)
from perfkit.snapshot.patches import Patch, named_owners, patches_in, renamed_functions
from perfkit.snapshot.pickling import Pickler, module_for
from perfkit.snapshot.placeholders import ADVICE, Missing, NotCopied
from perfkit.snapshot.shared import SCALARS, ModuleValues, is_same
from perfkit.snapshot.survey import Place, Survey, names_in
from perfkit.snapshot.torch_settings import COMPILER_CONFIGS, THREADS, TorchSettings

# Another machine has its own value for these.
_OF_THE_MACHINE = re.compile(r".*(PATH|HOME|VISIBLE_DEVICES)|PWD|USER")


class Fingerprint(NamedTuple):
    """A digest of all the code and settings in a snapshot, and whether any of the code is the user's."""

    digest: str
    has_users_code: bool


@dataclass
class Snapshot:
    """What `restore.Copy` needs. `pickled` has the value, the globals, the patches and torch's settings."""

    pickled: bytes = b""
    namespaces: list[str] = field(default_factory=list)
    modules: list[str] = field(default_factory=list)
    """The user's modules that are copied whole."""
    files: dict[str, str] = field(default_factory=dict)
    """Of every module of the user's that the caller has loaded."""
    imports: list[str] = field(default_factory=list)
    code_digests: dict[Place, str] = field(default_factory=dict)
    names: set[str] = field(default_factory=set)
    variables: dict[str, str] = field(default_factory=dict)
    module_values: dict[str, dict[str, Any]] = field(default_factory=dict)
    library_values: dict[str, dict[str, Any]] = field(default_factory=dict)
    uses_libraries: bool = False
    replaced_libraries: list[str] = field(default_factory=list)
    operators: torch_operators.Operators = field(default_factory=torch_operators.Operators)
    named_files: list[str] = field(default_factory=list)
    assigned_names: set[str] = field(default_factory=set)
    assigns_globals: bool = False


class Caller:
    """This process's shared state. It is read once, and serves every variant of a sweep."""

    def __init__(self) -> None:
        self.settings = TorchSettings().read()
        # A worker gets its thread count when it starts.
        del self.settings[THREADS]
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


class Snapshotter:
    """Surveys a value, and then pickles it. `modules` are copied although its code does not name them.

    Without `with_settings`, torch's settings and patches to installed code are left out.
    """

    def __init__(
        self,
        value: Any,
        caller: Caller,
        env: Collection[str] = (),
        modules: Collection[str] = (),
        with_settings: bool = True,
    ) -> None:
        self._value, self._caller, self._env, self._with_settings = value, caller, env, with_settings
        # A cached result may come from a variable that `env` changes.
        self._survey = survey = Survey(with_caches=not env)
        self._patches: dict[tuple[int, str], Patch] = {}
        self._imports: list[str] = []
        self._digests = {self._add(value, "the function")}
        for name in modules:
            survey.add(sys.modules[name])
        size = -1
        while size != (size := len(survey.names) + len(survey.installed) + len(survey.globals)):
            self._follow_names()

    def importable(self) -> list[str]:
        """The user's modules in the snapshot that have a file."""
        return [key for key in self._survey.namespaces if self._caller.files.get(key, "").endswith(".py")]

    def fingerprint(self) -> Fingerprint:
        survey = self._survey
        libraries = self._library_values()
        used_libraries = [libraries.get(path) for path in sorted(survey.libraries)]
        state, _ = Survey(with_caches=False).digest_of(
            [self._settings(), self._module_values(), used_libraries]
        )
        globals_ = sorted((key.partition(" ")[0], name, made) for (key, name), made in survey.digests.items())
        has_users_code = bool(survey.namespaces or survey.has_classes or self._patches)
        return Fingerprint(digest(sorted(self._digests), globals_, state, self._variables()), has_users_code)

    def snapshot(self, plain: Imported | None = None, with_env: Imported | None = None) -> Snapshot:
        """With an `env`, give the result of importing `importable()` without its variables and with them."""
        survey, caller = self._survey, self._caller
        from_import = self._set_by_env(plain, with_env) if plain and with_env else set()
        settings, module_values = self._settings(), self._module_values()
        if plain:
            # What the caller has not changed is left to the variables.
            settings = _changed(settings, plain.settings)
            module_values = {
                name: _changed(values, plain.values.get(name, {})) for name, values in module_values.items()
            }
        self._add(settings, "one of torch's settings")
        return Snapshot(
            pickled=self._pickled(settings, from_import),
            namespaces=list(survey.namespaces),
            modules=[key for key in survey.modules if key in caller.modules],
            files=caller.files,
            imports=self._imports,
            code_digests={} if from_import else dict(self._code_digests()),
            names=survey.names,
            variables=self._variables(),
            module_values=module_values,
            library_values=self._library_values(),
            uses_libraries=any(map(is_users_library, survey.libraries)),
            replaced_libraries=[path for path, is_replaced in caller.libraries.items() if is_replaced],
            operators=torch_operators.operators_for(survey.names, has_env=bool(self._env)),
            named_files=sorted(survey.paths),
            assigned_names=(assigned := self._assigned_names()),
            assigns_globals=any(name in assigned for _, name in survey.globals),
        )

    def _add(self, value: Any, what: str) -> str:
        result, obstacle = self._survey.add(value)
        if obstacle:
            raise NotCopied(f"{what} holds a {obstacle}, which cannot be copied to a worker. {ADVICE}")
        return result

    def _follow_names(self) -> None:
        """Add what the code reaches by a name alone: late imports, torch's operators, and patches."""
        survey = self._survey
        for function in list(survey.functions):
            for name in names_in(function.__code__, "IMPORT_NAME"):
                for imported in (name, package_of(name)):
                    survey.add(sys.modules.get(imported))
            for name in names_in(function.__code__, "LOAD_CONST") & self._caller.files.keys():
                survey.add(self._caller.modules[name])
        for definition in torch_operators.definitions_for(survey.names):
            self._digests.add(self._add(definition, f"the operator {definition._qualname}"))
        self._owners = named_owners(survey.installed.values(), survey.names)
        survey.installed |= {id(owner): owner for owner in self._owners}
        if self._with_settings:
            patches = self._caller.patches(self._packages() | {"torch", "torch_npu"})
            for patch in [*patches, *renamed_functions(self._owners, survey.names)]:
                if (id(patch.owner), patch.name) not in self._patches:
                    self._patches[id(patch.owner), patch.name] = patch
                    self._digests.add(self._add(tuple(patch), f"the patch to {patch.title}"))

    def _packages(self) -> set[str]:
        installed = self._survey.installed.values()
        homes = [
            vars(item).get("__name__") if is_module(item) else getattr(item, "__module__", "")
            for item in installed
        ]
        return {package_of(home) for home in homes if is_installed(package_of(home))} - {"perfkit"}

    def third_party_modules(self) -> list[str]:
        packages = set(filter(is_third_party, self._packages()))
        return sorted(
            name
            for name, module in list(sys.modules.items())
            if package_of(name) in packages and is_module(module)
        )

    def _variables(self) -> dict[str, str]:
        """The environment variables that the code names, for a worker on another machine."""
        names = sorted(self._survey.names & os.environ.keys() - set(self._env))
        return {name: os.environ[name] for name in names if not _OF_THE_MACHINE.fullmatch(name)}

    def _module_values(self) -> dict[str, dict[str, Any]]:
        return {name: self._caller.values(name) for name in self.third_party_modules()}

    def _library_values(self) -> dict[str, dict[str, Any]]:
        values = {}
        for path, is_replaced in self._caller.libraries.items():
            if is_replaced or not (is_users_library(path) and self._survey.namespaces):
                continue
            # A library that reads one of the variables may have kept the caller's value of it.
            if not any(f"{name}\0".encode() in Path(path).read_bytes() for name in self._env):
                values[path] = self._caller.values(path)
        return values

    def _settings(self) -> dict[str, Any]:
        settings = dict(self._caller.settings) if self._with_settings else {}
        homes = [str(getattr(item, "__module__", "")) for item in self._survey.installed.values()]
        compiles = "compile" in self._survey.names or any(home.startswith("torch._dynamo") for home in homes)
        if compiles or self.third_party_modules():
            return settings
        # Setting these imports the compiler, which takes seconds.
        return {name: value for name, value in settings.items() if name not in COMPILER_CONFIGS}

    def _set_by_env(self, plain: Imported, with_env: Imported) -> set[Place]:
        """The globals that the variables decide."""
        survey, places = self._survey, set()
        for function in survey.functions:
            # Such a function may keep a variable's value in a global when it is first called.
            if names_in(function.__code__, "LOAD_CONST") & set(self._env):
                home = str(function.__globals__.get("__name__"))
                places |= {(home, name) for name in names_in(function.__code__, "STORE_GLOBAL")}
        for place, callers in survey.digests.items():
            if plain.digests.get(place) == with_env.digests.get(place) or place in plain.varying:
                continue
            if callers != plain.digests.get(place):
                reason = "is set both in the caller and by the variant's env. Reload the module, or drop one"
                raise NotCopied(f"{'.'.join(place)} {reason}")
            places.add(place)
        return places & plain.digests.keys()

    def _code_digests(self) -> Iterator[tuple[Place, str]]:
        """Of the functions that a module's file defined. With them a worker can tell that it was edited."""
        for (key, name), value in self._survey.globals.items():
            is_defined_here = type(value) is FunctionType and value.__name__ == name
            if is_defined_here and value.__code__.co_filename == self._caller.files.get(key):
                yield (key, name), self._survey.digest_of(value.__code__)[0]

    def _assigned_names(self) -> set[str]:
        """The globals and attributes that the code can set."""
        names: set[str] = set()
        for function in self._survey.functions:
            code = function.__code__
            names |= names_in(code, "STORE_GLOBAL", "STORE_ATTR")
            if "setattr" in names_in(code, "LOAD_GLOBAL"):
                names |= names_in(code, "LOAD_CONST")
        return names

    def _pickled(self, settings: Mapping[str, Any], from_import: Collection[Place]) -> bytes:
        survey, assignments = self._survey, []
        replacements: dict[int, Recipe] = {}
        # Loading an object may call the user's code, so what that code needs is loaded first.
        deepest_first = list(survey.globals.items())[::-1]
        for place, value in sorted(deepest_first, key=lambda pair: not _is_inert(pair[1])):
            made = (imported_value, place) if place in from_import else self._substitute(place)
            if made and made[0] is imported_value:
                self._imports.append(place[0])
            if made and type(value) not in (*SCALARS, tuple):
                replacements.setdefault(id(value), made)
            assignments.append(_Call(_assign, *place, _Call(made[0], *made[1]) if made else value))
        patches = {(owner, name): value for owner, name, value in self._patches.values()}
        assignments += torch_operators.definitions_for(survey.names)
        stream = io.BytesIO()
        Pickler(stream, not self._env, replacements).dump(
            (assignments, self._value, self._owners, patches, settings)
        )
        return stream.getvalue()

    def _substitute(self, place: Place) -> Recipe | None:
        """For a global that cannot be copied: an equal one from a new import, or else a placeholder."""
        if place not in self._survey.uncopyable:
            return None
        key, name = place
        title = name if key.startswith("__main__") else f"{key.partition(' ')[0]}.{name}"
        reason = f"{title} holds a {self._survey.uncopyable[place]}, which cannot be copied to a worker"
        if name in self._survey.names and key in self.importable():
            reason = f"{reason}, and a new import does not give an equal one. {ADVICE}"
            return imported_value, (*place, self._survey.digests[place], reason, not self._env)
        return Missing, (f"{reason}. {ADVICE}",)


class _Call:
    """Loads as the result of a call."""

    def __init__(self, function: Any, *arguments: Any) -> None:
        self._recipe = function, arguments

    def __reduce__(self) -> Recipe:
        return self._recipe


def _assign(key: str, name: str, value: Any) -> None:
    vars(module_for(key))[name] = value


def _is_inert(value: Any) -> bool:
    return type(value) in (*SCALARS, FunctionType) or is_module(value)


def _changed(values: Mapping[str, Any], fresh: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in values.items() if not is_same(value, fresh.get(name))}
