"""Describing a Triton launch as text, for a process that has another Triton and no torch.

Each value becomes a Python expression that `lower.py` evaluates. The text has only what affects the compiled
code, so it is also the key of the verdict, and shapes that compile in the same way share one.
"""

import ast
import inspect
import re
import sys
import textwrap
from collections.abc import Collection, Iterator
from contextlib import suppress
from functools import cache
from numbers import Integral, Real
from pathlib import Path
from types import ModuleType
from typing import Any

import torch

from perfkit.errors import Unavailable
from perfkit.kernels.triton.counts import COUNTS

OP = "compile_check"
# Triton compiles a kernel again only for an integer that is 1, a multiple of this, or beyond 32 bits.
_ALIGNMENT = 16
_JIT_OPTIONS = ("do_not_specialize", "do_not_specialize_on_alignment", "noinline")


def described(kernel: Any, arguments: dict[str, Any]) -> dict[str, Any]:
    """Return a kernel, its arguments and the functions that it uses, as plain values.

    Args:
        kernel: A function under `triton.jit`, or the full name of one of perfkit's. A name needs no Triton.
        arguments: All of its arguments, by name.
    """
    writer = _Writer()
    unspecialised: Collection[Any]
    if isinstance(kernel, str):
        module, _, name = kernel.rpartition(".")
        expression = f"find({module!r}, {name!r})"
        constants, unspecialised = _constexpr_parameters(module, name), COUNTS
    else:
        expression = writer.function(kernel)
        constants = [name for name, kind in kernel.fn.__annotations__.items() if "constexpr" in str(kind)]
        unspecialised = _jit_options(kernel).get("do_not_specialize", ())
    written = {}
    for name, value in arguments.items():
        if name in constants or _is_constexpr(value):
            written[name] = writer.value(name, value.value if _is_constexpr(value) else value)
        else:
            written[name] = _typical(name, value, name not in unspecialised)
    return {"kernel": expression, "arguments": written, "functions": writer.functions}


def is_jit_function(value: Any) -> bool:
    return any(base.__name__ in ("JITFunction", "InterpretedFunction") for base in type(value).__mro__)


class _Writer:
    def __init__(self) -> None:
        self.functions: list[dict[str, Any]] = []
        self._indices: dict[int, int] = {}

    def value(self, name: str, value: Any) -> str:
        """Return the expression for a value that is known at compile time."""
        if _is_constexpr(value):
            return f"constexpr({self.value(name, value.value)})"
        if value is None or type(value) in (bool, int, str):
            return repr(value)
        if type(value) in (tuple, list, torch.Size):
            return f"({''.join(f'{self.value(name, item)}, ' for item in value)})"
        if path := _import_path(value):
            return f"find({', '.join(map(repr, path))})"
        if isinstance(value, Real):
            return repr(int(value)) if isinstance(value, Integral) else f"float('{float(value)}')"
        if is_jit_function(value):
            return self.function(value)
        reason = "expected a number, text, a part of Triton or a triton.jit function, to send to the compiler"
        raise Unavailable(OP, name, type(value), reason)

    def function(self, kernel: Any) -> str:
        if id(kernel) not in self._indices:
            self._indices[id(kernel)] = len(self.functions)
            definition = _definition(kernel)
            entry: dict[str, Any] = {"name": definition.name, "jit": _jit_options(kernel)}
            self.functions.append(entry)
            names = _replace_signature(definition, kernel.fn) | dict(_used_names(kernel.fn, definition))
            entry["source"] = ast.unparse(definition) + "\n"
            entry["names"] = {
                path: self.value(path, value) for path, value in names.items() if value is not kernel
            }
        return f"function({self._indices[id(kernel)]})"


def _typical(name: str, value: Any, is_specialised: bool) -> str:
    """Return the expression for a run-time argument that compiles to the same code as `value`."""
    if hasattr(value, "data_ptr") and hasattr(value, "dtype"):
        if re.search("float8|fp8", str(value.dtype)):
            reason = "triton-ascend 3.2.0 has no fp8 dtype, so the kernel was not checked"
            raise Unavailable(OP, name, value.dtype, reason)
        # `triton.reinterpret` wraps a tensor.
        tensor = value if isinstance(value, torch.Tensor) else value.base
        return f"pointer('{value.dtype}', {tensor.storage_offset() * tensor.itemsize % _ALIGNMENT})"
    if value is None or isinstance(value, bool):
        return repr(value)
    if isinstance(value, float):
        return "1.0"
    if not isinstance(value, int):
        reason = "triton-ascend 3.2.0 takes only a tensor, an int, a float or None, unless it is a constexpr"
        raise Unavailable(OP, name, type(value), reason)
    if is_specialised and value == 1:
        return "1"
    small = _ALIGNMENT if is_specialised and value % _ALIGNMENT == 0 else 3
    return str(small if -(2**31) <= value < 2**31 else small + (2**32 if value < 2**63 else 2**63))


def _is_constexpr(value: Any) -> bool:
    return type(value).__name__ == "constexpr"


def _jit_options(kernel: Any) -> dict[str, Any]:
    # Under TRITON_INTERPRET=1, a kernel keeps the options of `triton.jit` in its rewriter.
    options = kernel.rewriter.kwargs if hasattr(kernel, "rewriter") else vars(kernel)
    given = {name: options[name] for name in _JIT_OPTIONS if options.get(name)}
    return {name: value if name == "noinline" else sorted(value, key=str) for name, value in given.items()}


def _definition(kernel: Any) -> ast.FunctionDef:
    # A kernel from a snapshot has its source, which may differ from what its file has now.
    lines = getattr(kernel, "src", None) or getattr(kernel, "raw_src", None) or inspect.getsource(kernel.fn)
    statements = ast.parse(textwrap.dedent("".join(lines))).body
    return next(node for node in statements if isinstance(node, ast.FunctionDef))


def _replace_signature(definition: ast.FunctionDef, function: Any) -> dict[str, Any]:
    """Give the annotations and defaults new names, and return their values.

    Python evaluated them when the function was defined. Their own names may be gone, or have new values.
    """
    definition.decorator_list, definition.returns = [], None
    names = {"_constexpr": sys.modules["triton.language"].constexpr}
    for argument in definition.args.args:
        kind = function.__annotations__.get(argument.arg)
        if "constexpr" in str(kind):
            argument.annotation = ast.Name("_constexpr")
        elif kind is not None:
            # Triton reads only the annotation's text.
            text = kind if isinstance(kind, str) else getattr(kind, "__name__", repr(kind))
            argument.annotation = ast.Constant(text)
    defaults = {f"_default_{index}": value for index, value in enumerate(function.__defaults__ or ())}
    definition.args.defaults = [ast.Name(name) for name in defaults]
    return names | defaults


@cache
def _constexpr_parameters(module: str, name: str) -> list[str]:
    """Read a kernel's parameters from its file, since importing the file would need Triton."""
    file = Path(__file__).parents[3].joinpath(*module.split(".")).with_suffix(".py")
    statements = ast.parse(file.read_bytes()).body
    definition = next(node for node in statements if isinstance(node, ast.FunctionDef) and node.name == name)
    annotated = {arg.arg: ast.unparse(arg.annotation) for arg in definition.args.args if arg.annotation}
    return [parameter for parameter, annotation in annotated.items() if "constexpr" in annotation]


def _used_names(function: Any, definition: ast.FunctionDef) -> Iterator[tuple[str, Any]]:
    """Yield the outer names that a function uses, with their values. A user's module gives `module.name`."""
    code = function.__code__
    scope = dict(function.__globals__)
    for name, kind in scope.get("__annotations__", {}).items():
        # triton-ascend 3.2.0 takes `SIZE: tl.constexpr = 64` as a constant.
        if "constexpr" in str(kind) and name in scope and not _is_constexpr(scope[name]):
            scope[name] = sys.modules["triton.language"].constexpr(scope[name])
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):
            scope[name] = cell.cell_contents
    local_names = {*code.co_varnames, *code.co_cellvars}
    attributes = {node.value: node for node in ast.walk(definition) if isinstance(node, ast.Attribute)}
    for node in ast.walk(definition):
        if isinstance(node, ast.Name) and node.id in scope and node.id not in local_names:
            path, value, attribute = node.id, scope[node.id], attributes.get(node)
            while attribute and isinstance(value, ModuleType) and not _import_path(value):
                path, value = f"{path}.{attribute.attr}", getattr(value, attribute.attr, None)
                attribute = attributes.get(attribute)
            yield path, value


def _import_path(value: Any) -> tuple[str, ...]:
    """Return the module and attributes of a part of Triton or of Python's library, and otherwise ()."""
    # Triton's releases define a name in different modules, and all export it from `triton.language`.
    for name, exported in getattr(sys.modules.get("triton.language"), "__dict__", {}).items():
        if exported is value:
            return ("triton.language", name)
    if isinstance(value, ModuleType):
        path: tuple[str, ...] = (value.__name__,)
    elif type(value).__name__ == "dtype" and hasattr(value, "codegen_name"):
        path = ("triton.language", value.codegen_name())
    elif type(value).__name__ == "PROPAGATE_NAN":
        path = ("triton.language", "PropagateNan", value.name)
    else:
        function = value.fn if is_jit_function(value) else value
        path = (getattr(function, "__module__", None) or "", getattr(function, "__name__", ""))
    return path if all(path) and path[0].partition(".")[0] in ("triton", "math", "builtins") else ()
