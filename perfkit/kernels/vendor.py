"""Calling the vendor's operators through the installed torch_npu, or CANN's cann_ops_transformer."""

import importlib
import re
from functools import cache
from types import ModuleType
from typing import Any

import torch

from perfkit.core.rules import Arguments, Operator
from perfkit.errors import Unavailable, is_among

TRANSFORMER_OPS = "cann_ops_transformer"
INSTALL_TRANSFORMER_OPS = (
    "install the toolkit and ops packages of CANN 9.1 or later, then source its set_env.sh"
)


@cache
def installed(operator: Operator) -> tuple[Any, set[str]]:
    """Return torch_npu's function for an operator, and the names of its arguments."""
    name = f"npu_{operator.name}"
    if not hasattr(torch.ops.npu, name):
        reason = f"{_release()} has no {name}; it was added in releases 2.7.1.post2 and 2.9.0"
        raise Unavailable(operator.name, "variant", "vendor", reason)
    function = getattr(torch.ops.npu, name).default
    return function, {argument.name for argument in function._schema.arguments}


def call_vendor(operator: Operator, arguments: Arguments) -> Any:
    """Call torch_npu's function for an operator. Raises `Unavailable` if this release lacks it."""
    torch_npu = importlib.import_module("torch_npu")
    function, known_names = installed(operator)
    keywords = {}
    for name, value in arguments.items():
        if name in known_names:
            # The contract allows only hifloat8 as the value of a `*_dtype` argument.
            keywords[name] = torch_npu.hifloat8 if name.endswith("_dtype") else value
        elif not is_among(value, [operator.defaults.get(name)]):
            reason = f"{_release()} has no argument {name} for npu_{operator.name}"
            raise Unavailable(operator.name, name, getattr(value, "shape", value), reason)
    return _call(operator.name, function, **keywords)


def import_transformer_ops(op: str) -> ModuleType:
    """Import cann_ops_transformer. Raises `Unavailable` for `op` if it does not load."""
    try:
        # Upstream requires this order.
        importlib.import_module("torch_npu")
        return importlib.import_module(TRANSFORMER_OPS)
    except (ImportError, OSError, RuntimeError) as error:
        cause = str(error).strip().partition("\n")[0]
        reason = f"{TRANSFORMER_OPS} does not load ({cause}); {INSTALL_TRANSFORMER_OPS}"
        raise Unavailable(op, "variant", "vendor", reason) from error


def transformer_function(op: str, name: str) -> Any:
    """Return a function of cann_ops_transformer. Raises `Unavailable` for `op` if there is none."""
    if (function := getattr(import_transformer_ops(op), name, None)) is None:
        raise Unavailable(op, "variant", "vendor", f"this {TRANSFORMER_OPS} has no {name}; update CANN")
    return function


def call_transformer(op: str, name: str, /, *arguments: Any, **keywords: Any) -> Any:
    """Call a function of cann_ops_transformer. Raises `Unavailable` if this CANN lacks it."""
    return _call(op, transformer_function(op, name), *arguments, **keywords)


def _call(op: str, function: Any, /, *arguments: Any, **keywords: Any) -> Any:
    try:
        return function(*arguments, **keywords)
    except RuntimeError as error:
        # torch_npu looks for the operator in CANN only at the time of the call.
        if missing := re.search(r"(aclnn\w+)GetWorkspaceSize not in ", str(error)):
            reason = f"this CANN has no {missing[1]}; install the ops package of a release that has it"
            raise Unavailable(op, "variant", "vendor", reason) from error
        raise


def _release() -> str:
    return f"torch_npu {importlib.import_module('torch_npu').__version__}"
