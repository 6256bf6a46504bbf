"""The vendor's operators, through torch and whichever torch_npu is installed."""

import importlib
import re
from functools import cache
from typing import Any

import torch
from torch import Tensor

from perfkit.chips import Family, family_of
from perfkit.errors import ContractError, Unavailable, is_among
from perfkit.kernels.variant import Variant
from perfkit.specs.attention.contract import attention_of
from perfkit.specs.indexer.contract import indexer_of
from perfkit.specs.polar import POLAR
from perfkit.specs.rules import Arguments, Operator, soc_holding


def polar(abs: Tensor, angle: Tensor, out: Tensor | None = None) -> Tensor:
    return torch.polar(abs, angle) if out is None else torch.polar(abs, angle, out=out)


def indexer(**arguments: Any) -> Any:
    return _call(indexer_of(arguments), arguments)


def attention(**arguments: Any) -> Any:
    return _call(attention_of(arguments), arguments)


def require_build(variant: Variant, op: str, arguments: Arguments) -> None:
    """A build is compiled in, so naming one must not silently time another."""
    if op != POLAR.name:
        raise ContractError(op, "build", variant.build, "expected None, since only polar has two builds")
    soc = soc_holding(arguments["abs"])
    if soc is None:
        raise Unavailable(op, "build", variant.build, "upstream's builds run only on an NPU")
    ships = variant.build == "simt" and family_of(soc, op) == Family.ASCEND_950
    if not (ships or "ASCEND_CUSTOM_OPP_PATH" in variant.env):
        reason = f"{soc} does not ship it; name its package with env={{'ASCEND_CUSTOM_OPP_PATH': ...}}"
        raise Unavailable(op, "build", variant.build, reason)


@cache
def installed(operator: Operator) -> tuple[Any, set[str]]:
    """torch_npu's function for an operator, and the arguments in its schema."""
    name = f"npu_{operator.name}"
    if not hasattr(torch.ops.npu, name):
        reason = f"{_release()} has no {name}; it came with releases 2.7.1.post2 and 2.9.0"
        raise Unavailable(operator.name, "variant", "vendor", reason)
    function = getattr(torch.ops.npu, name).default
    return function, {argument.name for argument in function._schema.arguments}


def _call(operator: Operator, arguments: Arguments) -> Any:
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
