"""The caller's side: a snapshot of a value, with all the code and settings that it runs with."""

import io
import os
import re
import sys
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from types import FunctionType
from typing import Any

from perfkit.plain import digest
from perfkit.snapshot import torch_operators
from perfkit.snapshot.caller import Caller
from perfkit.snapshot.contents import Fingerprint, Snapshot
from perfkit.snapshot.imports import imported_value
from perfkit.snapshot.libraries import is_users_library
from perfkit.snapshot.objects import Recipe
from perfkit.snapshot.origins import (
    file_of,
    is_installed,
    is_module,
    is_third_party,
    package_of,
)
from perfkit.snapshot.patches import Patch, named_owners, renamed_functions
from perfkit.snapshot.pickling import Call, Pickler, module_for
from perfkit.snapshot.placeholders import ADVICE, Missing, NotCopied
from perfkit.snapshot.shared import SCALARS
from perfkit.snapshot.survey import Place, Survey, names_in
from perfkit.snapshot.torch_settings import COMPILER_CONFIGS
from perfkit.snapshot.with_env import Imports, changed_values, set_by_env

# Another machine has its own value for these.
_OF_THE_MACHINE = re.compile(r".*(PATH|HOME|VISIBLE_DEVICES)|PWD|USER")


class Snapshotter:
    """Surveys a value, and then pickles it. `modules` are copied although its code does not name them.

    Without `with_settings`, patches to installed code and torch's settings are left out, apart from the
    default dtype. `function` is the kernel that the value holds, if it holds one.
    """

    def __init__(
        self,
        value: Any,
        caller: Caller,
        env: Collection[str] = (),
        modules: Collection[str] = (),
        with_settings: bool = True,
        function: Any = None,
    ) -> None:
        self._value, self._caller, self._env, self._with_settings = value, caller, env, with_settings
        # A cached result may come from a variable that `env` changes.
        self._survey = survey = Survey(with_caches=not env)
        self._patches: dict[tuple[int, str], Patch] = {}
        self._function = function
        self._imports: list[str] = []
        self._must_be_equal: dict[Place, tuple[str, str]] = {}
        self._digests = {self._add(value, "the function")}
        self._add(caller.settings.get("global module hooks") if with_settings else None, "a global hook")
        for name in modules:
            survey.add(sys.modules[name])
        # What a name reaches has names too.
        while True:
            size = survey.size
            self._follow_names()
            if survey.size == size:
                break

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

    def snapshot(self, imports: Imports | None = None) -> Snapshot:
        """With an `env`, give the result of importing `importable()`."""
        survey, caller = self._survey, self._caller
        from_import = set_by_env(survey, self._env, imports) if imports else set()
        settings, module_values = self._settings(), self._module_values()
        if imports:
            plain = imports.plain
            settings = changed_values(settings, plain.settings)
            module_values = {
                name: changed_values(values, plain.values.get(name, {}))
                for name, values in module_values.items()
            }
        return Snapshot(
            pickled=self._pickled(settings, from_import),
            namespaces=list(survey.namespaces),
            modules=[key for key in survey.modules if key in caller.modules],
            files=caller.files,
            imports=self._imports,
            must_be_equal=self._must_be_equal,
            with_caches=not self._env,
            code_digests={} if from_import else dict(self._code_digests()),
            names=survey.names,
            variables=self._variables(),
            module_values=module_values,
            library_values=self._library_values(),
            uses_libraries=bool(self._imports)
            or "cffi" in self._packages()
            or any(map(is_users_library, survey.libraries)),
            replaced_libraries=[path for path, is_replaced in caller.libraries.items() if is_replaced],
            operators=torch_operators.operators_for(survey.names, has_env=bool(self._env)),
            named_files=sorted(
                survey.paths - set(caller.files.values()) - {file_of(sys.modules["__main__"])}
            ),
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
            # A relative import names a module of the function's own package, or of one above it.
            package = str(function.__globals__.get("__package__") or "").split(".")
            for name in names_in(function.__code__, "IMPORT_NAME"):
                for depth in range(len(package) + 1):
                    parts = [part for part in (*package[:depth], *name.split(".")) if part]
                    if ".".join(parts) in sys.modules:
                        survey.add(
                            [sys.modules.get(".".join(parts[:end])) for end in range(1, len(parts) + 1)]
                        )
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
        settings = dict(self._caller.settings)
        if not self._with_settings:
            settings = {"default dtype": settings["default dtype"]}
        homes = [str(getattr(item, "__module__", "")) for item in self._survey.installed.values()]
        compiles = "compile" in self._survey.names or any(home.startswith("torch._dynamo") for home in homes)
        if compiles or self.third_party_modules():
            return settings
        # Setting these imports the compiler, which takes seconds.
        return {name: value for name, value in settings.items() if name not in COMPILER_CONFIGS}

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
            if made and type(value) not in (*SCALARS, tuple) and self._is_replaceable(place, from_import):
                replacements.setdefault(id(value), made)
            assignments.append(Call(_assign, *place, Call(made[0], *made[1]) if made else value))
        patches = {(owner, name): value for owner, name, value in self._patches.values()}
        assignments += torch_operators.definitions_for(survey.names)
        stream = io.BytesIO()
        Pickler(stream, not self._env, replacements).dump(
            (assignments, self._value, self._owners, patches, settings)
        )
        return stream.getvalue()

    def _is_replaceable(self, place: Place, from_import: Collection[Place]) -> bool:
        """Whether every reference to this global's object means the global, and not another that holds it."""
        if place not in from_import:
            return True
        value = self._survey.globals[place]
        others = [
            other
            for other, held in self._survey.globals.items()
            if held is value and other not in from_import
        ]
        if not any(key == place[0] for key, _ in others):
            return True
        if value is self._function or any(key not in self.importable() for key, _ in others):
            reason = "is one of two names for a function, and the variant's env changes only that one"
            raise NotCopied(f"{'.'.join(place)} {reason}. Call it by name, from a function that you register")
        return False

    def _substitute(self, place: Place) -> Recipe | None:
        """For a global that cannot be copied: an equal one from a new import, or else a placeholder."""
        if place not in self._survey.uncopyable:
            return None
        key, name = place
        title = name if key.startswith("__main__") else f"{key.partition(' ')[0]}.{name}"
        reason = f"{title} holds a {self._survey.uncopyable[place]}, which cannot be copied to a worker"
        if name in self._survey.names and type(self._survey.globals[place]) is int:
            raise NotCopied(f"{reason}. Take the address inside the function, or pass isolate=False")
        if name in self._survey.names and key in self.importable():
            reason += ", and a new import gives another. Make it inside the function, or pass isolate=False"
            self._must_be_equal[place] = self._survey.digests[place], reason
            return imported_value, place
        return Missing, (f"{reason}. {ADVICE}",)


def _assign(key: str, name: str, value: Any) -> None:
    vars(module_for(key))[name] = value


def _is_inert(value: Any) -> bool:
    return type(value) in (*SCALARS, FunctionType) or is_module(value)
