"""Giving a worker the `torch.ops` operators that the caller has registered."""

import importlib
import re
import sys
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch._library.custom_ops import OPDEFS

from perfkit.snapshot.imports import import_users_modules
from perfkit.snapshot.origins import INSTALLED, STACK, file_of, is_installed, package_of
from perfkit.snapshot.placeholders import ModuleNeeded, NotCopied

_ADVICE = "Register it in a module, or with torch.library.custom_op, or pass isolate=False"
_KERNEL_KEYS = re.compile(r"CPU|CUDA|PrivateUse1|Composite\w+")


@dataclass
class Operators:
    names: list[str] = field(default_factory=list)
    """Those that the code names, such as `mylib::rope`."""
    libraries: list[str] = field(default_factory=list)
    must_load_libraries: bool = False
    module_files: dict[str, str] = field(default_factory=dict)
    """The loaded modules that could have registered one."""
    python_kernels: list[str] = field(default_factory=list)
    """Those registered through `torch.library`, such as `aten/polar/CPU`."""


def definitions_for(names: Collection[str]) -> list[Any]:
    """The user's `torch.library.custom_op` operators among these names. They can be copied."""
    return [
        definition
        for name, definition in list(OPDEFS.items())
        if _is_named(name, names) and not is_installed(getattr(definition._init_fn, "__module__", None))
    ]


def operators_for(names: Collection[str], has_env: bool) -> Operators:
    copied = {definition._qualname for definition in definitions_for(names)}
    wanted = sorted(name for name in _registered() - copied if _is_named(name, names))
    files = {name: file_of(module) for name, module in list(sys.modules.items())} if wanted else {}
    files.pop("__main__", None)
    for name in wanted:
        if name in torch.library._defs and _source_of(name, "debug") not in files.values():
            raise NotCopied(_not_registered(name))
    return Operators(
        wanted,
        sorted(torch.ops.loaded_libraries),
        # With an `env`, a module may load another build of the same library.
        must_load_libraries=not has_env,
        module_files={name: file for name, file in files.items() if file and package_of(name) not in STACK},
        python_kernels=[kernel for kernel in torch.library._impls if _is_users_kernel(kernel, wanted)],
    )


def load(operators: Operators, copied: Collection[str], files: Mapping[str, str]) -> bool:
    """In a worker, load what registers the operators. Returns whether the user's own library may hold one."""
    if operators.must_load_libraries or _missing(operators):
        for path in set(operators.libraries) - torch.ops.loaded_libraries:
            # A library that the caller has deleted matters only if an operator is then missing.
            if Path(path).exists():
                torch.ops.load_library(path)
    for name in _missing(operators):
        # torch does not record which module registered an operator, but that module has its name in it.
        for module, file in operators.module_files.items():
            if _mentions(file, name):
                if file.endswith(".so") or file.startswith(INSTALLED):
                    importlib.import_module(module)
                elif module in copied:
                    import_users_modules([module], files)
                else:
                    # The operator's code will use this module's globals.
                    raise ModuleNeeded(module)
    for name in _missing(operators):
        raise NotCopied(_not_registered(name))
    return any(not name.startswith(("aten::", "npu::")) for name in operators.names)


def require_kernels(operators: Operators) -> None:
    if missing := sorted(set(operators.python_kernels) - torch.library._impls):
        raise NotCopied(f"a worker lacks the torch.library kernel {missing[0]}. {_ADVICE}")


def _not_registered(operator: str) -> str:
    return f"no module or library registers torch.ops.{operator.replace('::', '.')}. {_ADVICE}"


def _source_of(operator: str, entry: str) -> str:
    """The file that made the `Library` behind an operator's definition (`debug`) or its kernel for a key."""
    source = re.search(
        rf"^{entry}\S*: registered at (.*?):\d+", torch._C._dispatch_dump(operator), re.MULTILINE
    )
    return source[1] if source else ""


def _registered() -> set[str]:
    return {name.partition(".")[0] for name in torch._C._dispatch_get_all_op_names()}


def _missing(operators: Operators) -> list[str]:
    return sorted(set(operators.names) - _registered()) if operators.names else []


def _is_named(operator: str, names: Collection[str]) -> bool:
    return all(part in names for part in operator.split("::"))


def _mentions(file: str, operator: str) -> bool:
    return Path(file).is_file() and operator.partition("::")[2].encode() in Path(file).read_bytes()


def _is_users_kernel(kernel: str, named: Collection[str]) -> bool:
    """Whether the user registered it, for a named operator or in place of one of torch's own."""
    namespace, name, key = kernel.split("/")
    if not _KERNEL_KEYS.fullmatch(key) or not (
        namespace == "aten" or f"{namespace}::{name.partition('.')[0]}" in named
    ):
        return False
    return not re.search(r"/(torch|torch_npu)/(?!library\.py)", _source_of(f"{namespace}::{name}", key))
