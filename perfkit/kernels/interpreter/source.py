"""A kernel's source as a Python function that the interpreter can call.

Triton's own rewriting loses closures, writes to the kernel's module, and evaluates annotations and defaults
again, whose names a worker may not have.
"""

import ast
import inspect
import textwrap
from functools import cache
from types import CodeType, FunctionType
from typing import Any

from triton.runtime import interpreter

# Marks the frames of kernels in a traceback.
KERNEL_MARK = "<kernel>"


def python_function(kernel: Any) -> FunctionType:
    """Return the function, with the values that its globals have now."""
    original = kernel.fn
    closure = inspect.getclosurevars(original).nonlocals if original.__closure__ else {}
    # The rewritten code uses some of the interpreter's globals.
    namespace = vars(interpreter) | original.__globals__ | closure | {KERNEL_MARK: True}
    return FunctionType(_code_of(kernel), namespace, None, original.__defaults__)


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
