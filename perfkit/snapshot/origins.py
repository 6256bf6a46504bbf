"""Whether code is the user's, a third party's, or part of the stack that perfkit runs on."""

import functools
import os
import site
import sys
import sysconfig
from pathlib import Path
from types import FunctionType, ModuleType
from typing import Any

# These change their own globals as they run. Their settings are copied by name, in torch_settings.py.
_LIBRARIES = {
    *("perfkit", "torch", "torch_npu", "torchgen", "functorch", "triton", "numba", "llvmlite", "numpy"),
    *("scipy", "pandas", "pyarrow", "matplotlib", "psutil", "tqdm", "cloudpickle", "ray"),
    *("IPython", "ipykernel", "pytest", "_pytest"),
    "_remote_module_non_scriptable",  # torch 2.7 writes this module to a temporary folder.
}
STACK = _LIBRARIES | sys.stdlib_module_names
_INSTALL_FOLDERS = (
    *(sysconfig.get_path("stdlib"), sysconfig.get_path("platstdlib")),
    *("/lib", "/lib64", "/usr/lib", "/usr/lib64", f"{sys.base_prefix}/lib"),
    *(os.environ.get("ASCEND_HOME_PATH"), *site.getsitepackages(), site.getusersitepackages()),
)
INSTALLED = tuple(
    f"{path}/" for folder in _INSTALL_FOLDERS if folder for path in (Path(folder), Path(folder).resolve())
)


def package_of(module_name: Any) -> str:
    return str(module_name).partition(".")[0]


def globals_of(module: Any) -> dict[str, Any]:
    # vars and getattr would make a lazy module load itself.
    return object.__getattribute__(module, "__dict__") if is_module(module) else {}


def file_of(module: Any) -> str:
    file = globals_of(module).get("__file__")
    return file if isinstance(file, str) else ""


def is_module(value: Any) -> bool:
    return issubclass(type(value), ModuleType)


def is_extension(module: Any) -> bool:
    return file_of(module).endswith(".so")


def is_installed(module_name: Any) -> bool:
    """Return whether a worker imports this module by name. The user's Python modules are copied."""
    module = sys.modules.get(module_name)
    package = package_of(module_name)
    if module_name == "__main__" or package not in sys.modules:
        return False
    if package in _LIBRARIES or is_extension(module):
        return True
    if file := file_of(module) or file_of(sys.modules[package]):
        return file.startswith(INSTALLED) or file.endswith(".so")
    # A namespace package has folders and no file. A module that is built into Python has neither.
    folders = list(vars(sys.modules[package]).get("__path__", ())) if is_module(module) else []
    return folders[0].startswith(INSTALLED) if folders else package in STACK


def is_third_party(module_name: Any) -> bool:
    return package_of(module_name) not in STACK and is_installed(module_name)


def users_modules() -> dict[str, ModuleType]:
    return {
        name: module
        for name, module in list(sys.modules.items())
        if is_module(module) and not is_installed(name)
    }


def is_users_callable(value: Any) -> bool:
    """Return whether this is one of the user's functions or callable objects."""
    kind = type(value)
    if kind in (staticmethod, classmethod):
        return is_users_callable(value.__func__)
    if kind is functools.partial:
        return is_users_callable(value.func)
    if kind is FunctionType:
        name, file = value.__globals__.get("__name__"), value.__globals__.get("__file__")
        is_users = (name in sys.modules or isinstance(file, str)) and not is_installed(name)
        return is_users or is_users_callable(vars(value).get("__wrapped__"))
    if not callable(value) or issubclass(kind, type):
        return False
    methods = [vars(base).get("__call__") for base in kind.__mro__]
    return kind.__module__ == "unittest.mock" or any(
        type(method) is FunctionType and is_users_callable(method) for method in methods
    )
