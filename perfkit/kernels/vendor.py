"""Calling the vendor's operators through the installed torch_npu."""

import importlib
import re
from functools import cache
from typing import Any

import torch

from perfkit.core.rules import Arguments, Operator
from perfkit.errors import Unavailable, is_among


@cache
def installed(operator: Operator) -> tuple[Any, set[str]]:
    """torch_npu's function for an operator, and the arguments in its schema."""
    name = f"npu_{operator.name}"
    if not hasattr(torch.ops.npu, name):
        reason = f"{_release()} has no {name}; it came with releases 2.7.1.post2 and 2.9.0"
        raise Unavailable(operator.name, "variant", "vendor", reason)
    function = getattr(torch.ops.npu, name).default
    return function, {argument.name for argument in function._schema.arguments}


def call_vendor(operator: Operator, arguments: Arguments) -> Any:
    """Call torch_npu's function for an operator. Raises `Unavailable` if this release lacks it."""
    torch_npu = importlib.import_module("torch_npu")
    function, schema = installed(operator)
    passed = {}
    for name, value in arguments.items():
        if name in schema:
            # The contract lets a `*_dtype` argument declare hifloat8 and nothing else.
            passed[name] = torch_npu.hifloat8 if name.endswith("_dtype") else value
        elif not is_among(value, [operator.defaults.get(name)]):
            reason = f"{_release()} has no argument {name} for npu_{operator.name}"
            raise Unavailable(operator.name, name, getattr(value, "shape", value), reason)
    try:
        return function(**passed)
    except RuntimeError as error:
        # torch_npu looks for CANN's side of an operator only when it is called.
        if missing := re.search(r"(aclnn\w+)GetWorkspaceSize not in ", str(error)):
            reason = f"this CANN has no {missing[1]}: install the ops package of a release that has it"
            raise Unavailable(operator.name, "variant", "vendor", reason) from error
        raise


def _release() -> str:
    return f"torch_npu {importlib.import_module('torch_npu').__version__}"
