"""Giving a worker the `torch.ops` operators that the caller has registered."""

import importlib
import itertools
import re
import sys
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any

import torch
from torch._library.custom_ops import OPDEFS

from perfkit.snapshot.imports import import_users_modules
from perfkit.snapshot.origins import STACK, file_of, globals_of, is_installed, package_of
from perfkit.snapshot.pickling import Namespace
from perfkit.snapshot.placeholders import ModuleNeeded, NotCopied
from perfkit.snapshot.shared import Opaque, SharedState

_ADVICE = "Register it in a module, or with torch.library.custom_op, or pass isolate=False"
_KERNEL_KEYS = re.compile(r"CPU|CUDA|PrivateUse1|Composite\w+")


@dataclass
class Operators:
    names: list[str]
    """The operators that the code names, such as `mylib::rope`."""
    libraries: list[str]
    must_load_libraries: bool
    sources: dict[str, list[str]]
    """For each operator, the modules that are known to take part in registering it."""
    module_files: dict[str, str]
    """The other loaded modules that could have registered one."""
    python_kernels: list[str]
    """The kernels that were registered through `torch.library`, such as `aten/polar/CPU`."""


class Overrides(SharedState):
    """Kernels that the user has put in place of torch's own. They cannot be switched off for a call."""

    name = "the kernels of torch's own operators"

    def read(self) -> dict[Any, Any]:
        return {"overrides": Opaque("kernels", _overrides(len(torch.library._impls)))}

    def write(self, name: Any, value: Any) -> None:
        raise TypeError("a registered kernel cannot be set")


@lru_cache(maxsize=1)
def _overrides(kernel_count: int) -> list[str]:
    return sorted(kernel for kernel in torch.library._impls if _is_users_kernel(kernel, ()))


def definitions_for(names: Collection[str]) -> list[Any]:
    """Return the user's `torch.library.custom_op` operators among these names. They can be copied."""
    return [
        definition
        for name, definition in list(OPDEFS.items())
        if _is_named(name, names) and not is_installed(getattr(definition._init_fn, "__module__", None))
    ]


def operators_for(names: Collection[str], namespaces: Mapping[str, Namespace], has_env: bool) -> Operators:
    """Return what a worker needs for the operators in `names`. `namespaces` has the code's globals."""
    copied = {definition._qualname for definition in definitions_for(names)}
    wanted = sorted(name for name in _registered() - copied if _is_named(name, names))
    files = {name: file_of(module) for name, module in list(sys.modules.items())} if wanted else {}
    files.pop("__main__", None)
    return Operators(
        wanted,
        sorted(torch.ops.loaded_libraries),
        # With an `env`, a module may load another build of the same library.
        must_load_libraries=not has_env,
        sources={name: _sources_of(name, files, namespaces) for name in wanted},
        module_files={name: file for name, file in files.items() if file and package_of(name) not in STACK},
        python_kernels=[kernel for kernel in torch.library._impls if _is_users_kernel(kernel, wanted)],
    )


def load(operators: Operators, copied: Collection[str], files: Mapping[str, str]) -> bool:
    """In a worker, load what registers the operators. Return whether a user's library may hold one.

    `files` has the caller's own modules, and `copied` those of them that the snapshot holds completely.
    """
    if operators.must_load_libraries or _missing(operators):
        for path in set(operators.libraries) - torch.ops.loaded_libraries:
            # A library that the caller has deleted matters only if an operator is then missing.
            if Path(path).exists():
                torch.ops.load_library(path)
    for name in _missing(operators):
        # torch does not record which module registered an operator, but that module has its name in it.
        candidates = (
            module for module, file in operators.module_files.items() if _names_operator(file, name)
        )
        for module in itertools.chain(operators.sources[name], candidates):
            if module not in files:
                importlib.import_module(module)
            elif module in copied:
                import_users_modules([module], files)
            else:
                # The operator's code will use this module's globals.
                raise ModuleNeeded(module)
            if name not in _missing(operators):
                break
    if missing := _missing(operators):
        raise NotCopied(_not_registered(missing[0]))
    return any(not name.startswith(("aten::", "npu::")) for name in operators.names)


def require_kernels(operators: Operators) -> None:
    if missing := sorted(set(operators.python_kernels) - torch.library._impls):
        raise NotCopied(f"a worker lacks the torch.library kernel {missing[0]}. {_ADVICE}")


def _not_registered(operator: str) -> str:
    return f"no module or library registers torch.ops.{operator.replace('::', '.')}. {_ADVICE}"


def _source_of(operator: str, entry: str) -> str:
    """Return the file that created the `Library` of an operator's definition (`debug`) or of a kernel."""
    source = re.search(
        rf"^{entry}\S*: registered at (.*?):\d+", torch._C._dispatch_dump(operator), re.MULTILINE
    )
    return source[1] if source else ""


def _registered() -> set[str]:
    return {name.partition(".")[0] for name in torch._C._dispatch_get_all_op_names()}


def _missing(operators: Operators) -> list[str]:
    """Return the operators that lack their definition, or a kernel that the caller registered from Python."""
    registered = _registered() if operators.names else set()
    for kernel in set(operators.python_kernels) - torch.library._impls:
        registered.discard(_operator_of(kernel))
    return sorted(set(operators.names) - registered)


def _operator_of(kernel: str) -> str:
    namespace, name, _ = kernel.split("/")
    return f"{namespace}::{name.partition('.')[0]}"


def _sources_of(operator: str, files: Mapping[str, str], namespaces: Mapping[str, Namespace]) -> list[str]:
    """Return the modules that are known to register an operator. Raises if a notebook registered it."""
    if operator in OPDEFS:
        return [OPDEFS[operator]._init_fn.__module__]
    if operator not in torch.library._defs:
        return []
    source = _source_of(operator, "debug")
    if source == "/dev/null":
        # torch 2.7 records no file, so look for the global that holds the operator's `Library`.
        loaded = {name: globals_of(module) for name, module in list(sys.modules.items())}
        holders = [key for key, names in {**loaded, **namespaces}.items() if _has_library(names, operator)]
        if not holders:
            return []
        modules = [key for key in holders if key in files]
    else:
        modules = [name for name, file in files.items() if file == source]
    if not modules:
        raise NotCopied(_not_registered(operator))
    return modules


def _has_library(namespace: Namespace, operator: str) -> bool:
    return any(
        type(value) is torch.library.Library and operator in value._op_defs
        for value in list(namespace.values())
    )


def _is_named(operator: str, names: Collection[str]) -> bool:
    return all(part in names for part in operator.split("::"))


def _names_operator(file: str, operator: str) -> bool:
    """Return whether a module's file has the operator's name in a form that could register it."""
    name = operator.partition("::")[2].encode()
    content = Path(file).read_bytes() if Path(file).is_file() else b""
    if file.endswith(".so"):
        return name in content and b"5torch7Library" in content
    return name in content and bool(re.search(rb"[\"':]" + name + rb"[\"'(]", content))


def _is_users_kernel(kernel: str, named: Collection[str]) -> bool:
    """Return whether the user registered it, for a named operator or in place of one of torch's own."""
    namespace, name, key = kernel.split("/")
    if not (_KERNEL_KEYS.fullmatch(key) and (namespace == "aten" or _operator_of(kernel) in named)):
        return False
    return not re.search(r"/(torch|torch_npu)/(?!library\.py)", _source_of(f"{namespace}::{name}", key))
