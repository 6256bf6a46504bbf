"""Cases and variants that a user types, as on the command line. Only literals are read, so no text is run."""

import ast
from typing import Any

import torch

from perfkit.core.case import Case
from perfkit.core.registry import case_types
from perfkit.errors import ContractError, format_choices


def parse_call(text: str, op: str, argument: str, example: str) -> tuple[str, dict[str, Any]]:
    """Return the name and keyword arguments in text such as `simd(tile=256)`, or just `simd`."""
    try:
        call = ast.parse(text.strip(), mode="eval").body
        if not isinstance(call, ast.Call):
            return text.strip(), {}
        if not call.args:
            fields = {str(keyword.arg): _literal(keyword.value) for keyword in call.keywords}
            return ast.unparse(call.func).removeprefix("pk."), fields
    except (SyntaxError, ValueError, TypeError, AttributeError, RecursionError, MemoryError):
        pass
    raise ContractError(op, argument, text, f"expected a name with named, literal values, such as {example}")


def case_from_text(text: str, op: str) -> Case:
    """Return the case that text such as `NormRope(tokens=64)` names."""
    return build_case(*parse_call(str(text), op, "case", "Name(size=8192, mode='fast')"), op)


def build_case(type_name: str, fields: dict[str, Any], op: str) -> Case:
    known = case_types()
    if type_name not in known:
        raise ContractError(op, "case", type_name, f"expected a case of the class {format_choices(known)}")
    if "given" in fields:
        raise ContractError(op, "case", type_name, "expected no `given`, since text cannot hold tensors")
    try:
        return known[type_name](**fields)
    except TypeError as error:
        raise ContractError(op, "case", type_name, str(error).replace(".__init__()", "")) from error


def dtype_named(text: str) -> torch.dtype | None:
    """Return the dtype for text such as `torch.bfloat16` or `bfloat16`."""
    value = vars(torch).get(text.removeprefix("torch."))
    return value if isinstance(value, torch.dtype) else None


def _literal(node: ast.expr) -> Any:
    if isinstance(node, ast.Attribute) and (dtype := dtype_named(ast.unparse(node))):
        return dtype
    return ast.literal_eval(node)
