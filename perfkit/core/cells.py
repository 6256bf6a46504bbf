"""A case's fields as the cells of a workload file or a form, and back."""

import dataclasses
import re
from collections.abc import Mapping
from typing import Any

import torch

from perfkit.core.case import Case
from perfkit.core.registry import case_types, is_users, simple_name
from perfkit.core.text import dtype_named
from perfkit.core.tiling import has_default
from perfkit.errors import ContractError, format_choices
from perfkit.headers import plain_name

WORDS = {"true": True, "yes": True, "false": False, "no": False, "none": None, "scalar": ()}
NOTE_COLUMNS = ("", "note", "notes", "comment", "comments", "remarks", "description", "source")
"""Columns that are ignored, unless the case has a field of that name."""

# A spreadsheet may add ".0" or ",00". Three digits after the mark could be a thousands group.
_INTEGER = r"\s*([+-]?\d+)(?:[.,]0{1,2})?\s*"
_DECIMAL = r"[+-]?(\d+\.?\d*|\.\d+|\d+,(\d{1,2}|\d{4,})|0,\d+)(e[+-]?\d+)?|[+-]?inf"
_FRACTION = r"[+-]?(?![1-9]\d{0,2}\.\d{3}$)(\d+\.\d+(e-\d+)?|\d+e-\d+)"
_FORMULA = r"['\s]*[=+@-]"


def case_type_named(cell: str) -> type[Case] | None:
    known = case_types()
    loosely = {simple_name(name): case_type for name, case_type in known.items()}
    return known.get(cell) or loosely.get(simple_name(plain_name(cell)))


def case_from_cells(cells: Mapping[str, str]) -> Case:
    """Return the case of one row. `cells` has the cells that are not empty, by `plain_name` of the column."""
    op = cells.get("op", "")
    if (case_type := case_type_named(op)) is None:
        raise ContractError("read_cases", "op", op, f"expected {format_choices(case_types())}, got {op!r}")
    fields = fields_by_column(case_type, "read_cases")
    for column, cell in cells.items():
        if column not in (*fields, "op", *NOTE_COLUMNS):
            names = ", ".join(field.name for field in fields.values())
            raise ContractError("read_cases", column, cell, f"{op} has no such field: it has {names}")
    for column, field in fields.items():
        if not has_default(field) and column not in cells:
            reason = f"expected a value, since {op} has no default for it"
            raise ContractError("read_cases", field.name, None, reason)
    return case_type(
        **{
            field.name: read_cell(case_type, field, cells[column])
            for column, field in fields.items()
            if column in cells
        }
    )


def case_to_cells(case: Case) -> dict[str, str]:
    """Return the row of one case. Raises if the row would be read back as another case."""
    cells = {"op": type(case).__name__}
    for field in fields_by_column(type(case), "write_cases").values():
        value = getattr(case, field.name)
        cell = cells[field.name] = "" if value is None and field.default is None else write_cell(value)
        try:
            is_kept = (
                field.name == "name"
                or (read_cell(type(case), field, cell.strip()) if cell else field.default) == value
            )
        except ContractError:
            is_kept = False
        if not is_kept:
            reason = "expected a value that a cell can hold: a number, text, a dtype or a tuple of sizes"
            raise ContractError("write_cases", field.name, value, reason)
    return cells


def fields_by_column(case_type: type[Case], op: str) -> dict[str, dataclasses.Field[Any]]:
    fields: dict[str, dataclasses.Field[Any]] = {}
    for field in dataclasses.fields(case_type):
        if (column := plain_name(field.name)) in fields:
            reason = f"expected a name that differs from {fields[column].name!r} in more than letter case"
            raise ContractError(op, "field", field.name, reason)
        if field.init and field.name != "given":
            fields[column] = field
    return fields


def write_cell(value: Any) -> str:
    if isinstance(value, tuple):
        return f"[{', '.join(map(str, value))}]"
    # An apostrophe keeps a spreadsheet from running the text as a formula.
    return re.sub(f"^(?={_FORMULA})", "'", value) if isinstance(value, str) else str(value)


def read_cell(case_type: type[Case], field: dataclasses.Field[Any], cell: str) -> Any:
    """Return a cell as the field's kind of value. Text that fits no kind is left for the case to refuse."""
    text, word = re.sub(f"^'(?={_FORMULA})", "", cell), cell.lower()
    # A built-in case has only fixed choices as text, so their letter case can be put right.
    has_choices = not is_users(case_type)
    if field.name == "name":
        return text
    if _is_of(field, str) and not has_choices:
        return None if word == "none" and _is_of(field, type(None)) else text
    if _is_of(field, torch.dtype) or word.startswith("torch."):
        if word != "none" and dtype_named(word) is None:
            raise ContractError(
                "read_cases", field.name, cell, f"expected a dtype, such as bfloat16, got {cell!r}"
            )
        return dtype_named(word)
    if _is_of(field, bool) and word in ("0", "1"):
        return word == "1"
    if word in WORDS:
        return WORDS[word]
    if (number := _number(field, cell)) is not None:
        return number
    if not has_choices:
        if _is_of(field, bool):
            raise ContractError("read_cases", field.name, cell, f"expected true or false, got {cell!r}")
        return text
    return cell.upper() if isinstance(field.default, str) and field.default.isupper() else word


def _is_of(field: dataclasses.Field[Any], kind: type) -> bool:
    """Return whether a field's annotation or its default says that it holds this kind of value."""
    annotation = field.type.__name__ if type(field.type) is type else str(field.type)
    name = "None|Optional" if kind is type(None) else kind.__name__
    return type(field.default) is kind or bool(re.search(rf"\b({name})\b", annotation))


def _number(field: dataclasses.Field[Any], cell: str) -> Any:
    """Return a number or a tuple of sizes, or None if the cell is other text."""
    word = cell.lower()
    if whole := re.fullmatch(_INTEGER, word):
        return float(whole[1]) if _is_of(field, float) else int(whole[1])
    if _is_of(field, float) and re.fullmatch(_DECIMAL, word):
        return float(word.replace(",", "."))
    # With no annotation, a user's field may hold a fraction. But 1.000 may have a thousands mark.
    if field.type is Any and type(field.default) is not int and re.fullmatch(_FRACTION, word):
        return float(word)
    # A spreadsheet shows 131072 as 1.31E+05, so an exponent is accepted only if it hides no digit.
    if (short := re.fullmatch(r"(\d)[.,]?(\d*)e\+?(\d+)", word)) and len(short[2]) == int(short[3]):
        return int(short[1] + short[2])
    # A leading zero, or commas with and without a space, are signs of a thousands mark.
    is_list = re.fullmatch(r"\d+(\s*[x×]\s*\d+)+|[(\[]\s*(-?\d+\s*[,;]\s*)*(-?\d+)?\s*[)\]]", word)
    if is_list and not re.search(r"(?<!\d)0\d", word) and not (", " in word and re.search(r",\d", word)):
        return tuple(map(int, re.findall(r"-?\d+", word)))
    if re.fullmatch(r"[\d\s.,;'’+e()[\]x×-]+", word) and re.search(r"\d", word):
        reason = f"expected a whole number with no thousands mark, or a list like (3, 4) or 3x4, got {cell!r}"
        if _is_of(field, float):
            reason = f"expected a number with no thousands mark, like 100 or 6.3, got {cell!r}"
        raise ContractError("read_cases", field.name, cell, reason)
    return None
