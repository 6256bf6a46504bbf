"""A kernel's source as a Python function that the interpreter can call.

Triton's own rewriting loses closures, writes to the kernel's module, and evaluates annotations and defaults
again, whose names a worker may not have.
"""

import ast
import inspect
import textwrap
from collections.abc import Iterator
from functools import cache
from types import CodeType, FunctionType
from typing import Any

import triton.language as tl
from triton.runtime import interpreter

# Marks the frames of kernels in a traceback.
KERNEL_MARK = "<kernel>"


def python_function(kernel: Any) -> FunctionType:
    """Return the function, with the values that its globals have now."""
    original = kernel.fn
    closure = inspect.getclosurevars(original).nonlocals if original.__closure__ else {}
    visible = original.__globals__ | closure
    for name in visible.keys() & {*original.__code__.co_names, *closure}:
        # After `from triton.language import exp`, the name would still mean the compiler's function.
        if getattr(visible[name], "__module__", "") in (tl.core.__name__, tl.math.__name__):
            visible[name] = getattr(tl, getattr(visible[name], "__name__", ""), visible[name])
    # The rewritten code uses some of the interpreter's globals.
    namespace = vars(interpreter) | visible | {KERNEL_MARK: True, "range": tensor_range}
    return FunctionType(_code_of(kernel), namespace, None, original.__defaults__)


def tensor_range(*bounds: Any, step: Any = None, **_hints: Any) -> Iterator[Any]:
    """Stands for `range` and `tl.range`. The interpreter would count with Python's integers."""
    bounds = bounds if step is None else (*bounds, step)
    numbers, builder = range(*bounds), interpreter.interpreter_builder
    has_wide_bound = any(isinstance(bound, tl.tensor) and bound.dtype.int_bitwidth > 32 for bound in bounds)
    if has_wide_bound or max(abs(numbers.start), abs(numbers.stop)) >= 2**31:
        return (tl.tensor(builder.get_int64(number), tl.int64) for number in numbers)
    return (tl.tensor(builder.get_int32(number), tl.int32) for number in numbers)


@cache
def _code_of(kernel: Any) -> CodeType:
    # A kernel from a snapshot has its source, which may differ from what its file has now.
    lines = getattr(kernel, "raw_src", None) or inspect.getsourcelines(kernel.fn)[0]
    tree = interpreter.ASTTransformer().visit(ast.parse(textwrap.dedent("".join(lines))))
    tree.body[0].decorator_list = []
    original = kernel.fn.__code__
    ast.increment_lineno(ast.fix_missing_locations(tree), original.co_firstlineno - 1)
    constants = compile(tree, original.co_filename, "exec").co_consts
    return [constant for constant in constants if isinstance(constant, CodeType)][-1]
