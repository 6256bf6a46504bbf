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
    try:
        return function(**keywords)
    except RuntimeError as error:
        # torch_npu looks for the operator in CANN only at the time of the call.
        if missing := re.search(r"(aclnn\w+)GetWorkspaceSize not in ", str(error)):
            reason = f"this CANN has no {missing[1]}; install the ops package of a release that has it"
            raise Unavailable(operator.name, "variant", "vendor", reason) from error
        raise


def _release() -> str:
    return f"torch_npu {importlib.import_module('torch_npu').__version__}"
