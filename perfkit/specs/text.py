"""Cases and variants from the text that they print as. Only literals are read, so no text is run."""

import ast
import re
from typing import Any

from perfkit.errors import ContractError, spell
from perfkit.specs.case import CASE_TYPES, Case


def parse_call(text: str, op: str, argument: str, example: str) -> tuple[str, dict[str, Any]]:
    """The name and keyword arguments in text such as `simd(tile=256)`, or just `simd`."""
    try:
        found = ast.parse(text.strip(), mode="eval").body
        if not isinstance(found, ast.Call):
            return text.strip(), {}
        if not found.args:
            fields = {str(each.arg): ast.literal_eval(each.value) for each in found.keywords}
            return ast.unparse(found.func).removeprefix("pk."), fields
    except (SyntaxError, ValueError, TypeError, AttributeError, RecursionError, MemoryError):
        pass
    raise ContractError(op, argument, text, f"expected a name with named, literal values, such as {example}")


def case_from_text(text: str, op: str) -> Case:
    """A case that was made from a user's tensors comes back with their sizes only."""
    sized = re.sub(r"(, )?inputs=<\w+>", "", str(text))
    name, fields = parse_call(sized, op, "case", "Indexer(kv_len=8192, quant='int8')")
    known = {kind.__name__: kind for kind in CASE_TYPES.values()}
    if name not in known:
        raise ContractError(op, "case", text, f"expected a case of the class {spell(known)}")
    if "given" in fields:
        raise ContractError(op, "case", text, "expected no `given`, since text cannot hold tensors")
    try:
        return known[name](**fields)
    except TypeError as error:
        raise ContractError(op, "case", text, str(error).replace(".__init__()", "")) from error
