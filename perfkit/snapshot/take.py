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
from perfkit.snapshot.origins import file_of, is_installed, is_module, is_third_party, package_of
from perfkit.snapshot.patches import Patch, named_owners, renamed_functions
from perfkit.snapshot.pickling import Call, Pickler, module_for
from perfkit.snapshot.placeholders import ADVICE, Missing, NotCopied
from perfkit.snapshot.shared import SCALARS
from perfkit.snapshot.survey import GlobalKey, Survey, names_in
from perfkit.snapshot.torch_settings import COMPILER_CONFIGS
from perfkit.snapshot.with_env import Imports, changed_values, set_by_env

# Another machine has its own value for these.
_MACHINE_VARIABLES = re.compile(r".*(PATH|HOME|VISIBLE_DEVICES)|PWD|USER")


class Snapshotter:
    """Collects what a value needs, and then makes its snapshot or its fingerprint.

    Args:
        value: What to copy.
        caller: The state of the caller's process.
        env: The names of the variant's environment variables.
        modules: Modules to copy although the code does not name them.
        with_settings: False leaves out patches to installed code, and torch's settings except the dtype.
        function: The kernel in `value`, if there is one.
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
        self._value = value
        self._caller = caller
        self._env = env
        self._with_settings = with_settings
        # A cached result may come from a variable that `env` changes.
        self._survey = survey = Survey(with_caches=not env)
        self._patches: dict[tuple[int, str], Patch] = {}
        self._function = function
        self._imports: list[str] = []
        self._must_be_equal: dict[GlobalKey, tuple[str, str]] = {}
        self._digests = {self._add(value, "the function")}
        if with_settings:
            self._add(caller.settings.get("global module hooks"), "a global hook")
        for name in modules:
            survey.add(sys.modules[name])
        # Code that a name leads to has more names, so repeat until nothing is added.
        while True:
            size = survey.size
            self._follow_names()
            if survey.size == size:
                break

    def importable(self) -> list[str]:
        """Return the user's modules in the snapshot that have a file."""
        return [key for key in self._survey.namespaces if self._caller.files.get(key, "").endswith(".py")]

    def named_paths(self) -> set[str]:
        """Return the texts in the code and its values that may be paths."""
        return self._survey.paths

    def fingerprint(self) -> Fingerprint:
        survey = self._survey
        libraries = self._library_values()
        used_libraries = [libraries.get(path) for path in sorted(survey.libraries)]
        state, _ = Survey(with_caches=False).digest_of(
            [self._settings(), self._module_values(), used_libraries]
        )
        globals_ = sorted(
            (key.partition(" ")[0], name, value_digest)
            for (key, name), value_digest in survey.digests.items()
        )
        has_users_code = bool(survey.namespaces or survey.has_classes or self._patches)
        return Fingerprint(digest(sorted(self._digests), globals_, state, self._variables()), has_users_code)

    def snapshot(self, imports: Imports | None = None) -> Snapshot:
        """Return the snapshot. With an `env`, `imports` must be the result of importing `importable()`."""
        survey = self._survey
        caller = self._caller
        from_import = set_by_env(survey, self._env, imports) if imports else set()
        settings = self._settings()
        module_values = self._module_values()
        if imports:
            plain = imports.plain
            settings = changed_values(settings, plain.settings)
            module_values = {
                name: changed_values(values, plain.values.get(name, {}))
                for name, values in module_values.items()
            }
        # This also fills `_imports` and `_must_be_equal`.
        pickled = self._pickled(settings, from_import)
        has_library = "cffi" in self._packages() or any(map(is_users_library, survey.libraries))
        source_files = {*caller.files.values(), file_of(sys.modules["__main__"])}
        assigned = self._assigned_names()
        return Snapshot(
            pickled=pickled,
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
            uses_libraries=has_library or bool(self._imports),
            replaced_libraries=[path for path, is_replaced in caller.libraries.items() if is_replaced],
            operators=torch_operators.operators_for(survey.names, survey.namespaces, has_env=bool(self._env)),
            named_files=sorted(survey.paths - source_files),
            assigned_names=assigned,
            assigns_globals=any(name in assigned for _, name in survey.globals),
        )

    def _add(self, value: Any, description: str) -> str:
        result, uncopyable_type = self._survey.add(value)
        if uncopyable_type:
            raise NotCopied(
                f"{description} holds a {uncopyable_type}, which cannot be copied to a worker. {ADVICE}"
            )
        return result

    def _follow_names(self) -> None:
        """Add what the code reaches by a name alone: late imports, torch's operators, and patches."""
        survey = self._survey
        for function in list(survey.functions):
            self._add_imported_modules(function)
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

    def _add_imported_modules(self, function: FunctionType) -> None:
        # A relative import names a module of the function's own package, or of one above it.
        package = str(function.__globals__.get("__package__") or "").split(".")
        for name in names_in(function.__code__, "IMPORT_NAME"):
            for depth in range(len(package) + 1):
                parts = [part for part in (*package[:depth], *name.split(".")) if part]
                if ".".join(parts) in sys.modules:
                    with_parents = [".".join(parts[:end]) for end in range(1, len(parts) + 1)]
                    self._survey.add([sys.modules.get(module) for module in with_parents])

    def _packages(self) -> set[str]:
        installed = self._survey.installed.values()
        module_names = [
            vars(item).get("__name__") if is_module(item) else getattr(item, "__module__", "")
            for item in installed
        ]
        return {package_of(name) for name in module_names if is_installed(package_of(name))} - {"perfkit"}

    def third_party_modules(self) -> list[str]:
        packages = set(filter(is_third_party, self._packages()))
        return sorted(
            name
            for name, module in list(sys.modules.items())
            if package_of(name) in packages and is_module(module)
        )

    def _variables(self) -> dict[str, str]:
        """Return the environment variables that the code names, for a worker on another machine."""
        names = sorted(self._survey.names & os.environ.keys() - set(self._env))
        return {name: os.environ[name] for name in names if not _MACHINE_VARIABLES.fullmatch(name)}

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
        module_names = [str(getattr(item, "__module__", "")) for item in self._survey.installed.values()]
        compiles = "compile" in self._survey.names or any(
            name.startswith("torch._dynamo") for name in module_names
        )
        if compiles or self.third_party_modules():
            return settings
        # Setting these imports the compiler, which takes seconds.
        return {name: value for name, value in settings.items() if name not in COMPILER_CONFIGS}

    def _code_digests(self) -> Iterator[tuple[GlobalKey, str]]:
        """Yield a digest of each function from a module's file, so that a worker can detect an edit."""
        for (key, name), value in self._survey.globals.items():
            is_defined_here = type(value) is FunctionType and value.__name__ == name
            if is_defined_here and value.__code__.co_filename == self._caller.files.get(key):
                yield (key, name), self._survey.digest_of(value.__code__)[0]

    def _assigned_names(self) -> set[str]:
        """Return the globals and attributes that the code can set."""
        names: set[str] = set()
        for function in self._survey.functions:
            code = function.__code__
            names |= names_in(code, "STORE_GLOBAL", "STORE_ATTR")
            if "setattr" in names_in(code, "LOAD_GLOBAL"):
                names |= names_in(code, "LOAD_CONST")
        return names

    def _pickled(self, settings: Mapping[str, Any], from_import: Collection[GlobalKey]) -> bytes:
        survey = self._survey
        assignments = []
        replacements: dict[int, Recipe] = {}
        # Loading an object may call the user's code, so what that code needs is loaded first.
        deepest_first = list(survey.globals.items())[::-1]
        for global_key, value in sorted(
            deepest_first, key=lambda pair: not _loads_without_users_code(pair[1])
        ):
            substitute = (
                (imported_value, global_key) if global_key in from_import else self._substitute(global_key)
            )
            if substitute and substitute[0] is imported_value:
                self._imports.append(global_key[0])
            if (
                substitute
                and type(value) not in (*SCALARS, tuple)
                and self._is_replaceable(global_key, from_import)
            ):
                replacements.setdefault(id(value), substitute)
            assignments.append(
                Call(_assign, *global_key, Call(substitute[0], *substitute[1]) if substitute else value)
            )
        patches = {(owner, name): value for owner, name, value in self._patches.values()}
        assignments += torch_operators.definitions_for(survey.names)
        stream = io.BytesIO()
        Pickler(stream, not self._env, replacements).dump(
            (assignments, self._value, self._owners, patches, settings)
        )
        return stream.getvalue()

    def _is_replaceable(self, global_key: GlobalKey, from_import: Collection[GlobalKey]) -> bool:
        """Return whether to replace all references to this global's object, and not only the global."""
        if global_key not in from_import:
            return True
        value = self._survey.globals[global_key]
        others = [
            other_key
            for other_key, other_value in self._survey.globals.items()
            if other_value is value and other_key not in from_import
        ]
        if not any(key == global_key[0] for key, _ in others):
            return True
        if value is self._function or any(key not in self.importable() for key, _ in others):
            reason = "is one of two names for a function, and the variant's env changes only that one"
            raise NotCopied(
                f"{'.'.join(global_key)} {reason}. Call it by name, from a function that you register"
            )
        return False

    def _substitute(self, global_key: GlobalKey) -> Recipe | None:
        """Return what replaces a global that cannot be copied: a newly imported value, or a placeholder."""
        if global_key not in self._survey.uncopyable:
            return None
        key, name = global_key
        title = name if key.startswith("__main__") else f"{key.partition(' ')[0]}.{name}"
        reason = f"{title} holds a {self._survey.uncopyable[global_key]}, which cannot be copied to a worker"
        if name in self._survey.names and type(self._survey.globals[global_key]) is int:
            raise NotCopied(f"{reason}. Take the address inside the function, or pass isolate=False")
        if name in self._survey.names and key in self.importable():
            reason += ", and a new import gives another. Make it inside the function, or pass isolate=False"
            self._must_be_equal[global_key] = self._survey.digests[global_key], reason
            return imported_value, global_key
        return Missing, (f"{reason}. {ADVICE}",)


def _assign(key: str, name: str, value: Any) -> None:
    vars(module_for(key))[name] = value


def _loads_without_users_code(value: Any) -> bool:
    return type(value) in (*SCALARS, FunctionType) or is_module(value)
