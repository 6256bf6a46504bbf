"""A case as data. Each results row has it as JSON, in the column `case_json`."""

import dataclasses
import json
import math
import re
from collections.abc import Mapping
from dataclasses import dataclass
from enum import Enum
from typing import Any

import torch

from perfkit.core.case import Case, field_text
from perfkit.core.registry import case_types
from perfkit.core.text import build_case, dtype_named, parse_call
from perfkit.errors import ContractError, Refused
from perfkit.plain import json_object, plain


@dataclass(frozen=True)
class OnlyText:
    """A field's value that JSON cannot hold, such as a function."""

    text: str


@dataclass(frozen=True)
class CaseData:
    """What a row records of its case. It can be read where the case's class is not defined."""

    type_name: str
    module: str
    fields: dict[str, Any]
    has_given_inputs: bool = False

    def column_names(self) -> list[str]:
        """Return the names of the fields, and of the derived columns if the case's class is defined."""
        case_type = case_types().get(self.type_name)
        if case_type is None:
            return list(self.fields)
        own = [field.name for field in dataclasses.fields(case_type) if field.name != "given"]
        return list(dict.fromkeys([*self.fields, *own, *case_type.derived]))

    def build(self, op: str) -> Case:
        """Return the case. One that was made from a user's tensors comes back with their sizes only."""
        for name, value in self.fields.items():
            if isinstance(value, OnlyText):
                raise Refused(
                    op, f"a table has only the text of {self.type_name}'s field {name}: {value.text}"
                )
        return build_case(self.type_name, self.fields, op)


def case_columns(case: Case) -> dict[str, Any]:
    """Return the columns that say which case a row is of."""
    data = {
        "type": type(case).__name__,
        "module": type(case).__module__,
        "fields": {name: _encoded(value) for name, value in case.fields().items()},
        "has_given_inputs": case.given is not None,
    }
    fields = {name: _cell(value) for name, value in case.columns().items()}
    return {"case": repr(case), "op": case.op, **fields, "case_json": json.dumps(data, ensure_ascii=False)}


def case_data_of(row: Mapping[str, Any], op: str) -> CaseData:
    """Return the case of a results row, given as a dict."""
    text = row.get("case_json")
    if not isinstance(text, str):
        return _from_version_1(str(row["case"]), op)
    data = json_object(text)
    if not (str(data.get("type")).isidentifier() and isinstance(data.get("fields"), dict)):
        raise ContractError(op, "case_json", text, "expected the JSON that perfkit wrote")
    fields = {name: _decoded(value) for name, value in data["fields"].items()}
    return CaseData(data["type"], str(data.get("module")), fields, bool(data.get("has_given_inputs")))


def _cell(value: Any) -> Any:
    # pandas may keep only an enum's value, and a store keeps its text.
    if isinstance(value, Enum):
        return plain(value)
    return field_text(value) if isinstance(value, torch.dtype) or callable(value) else value


def _from_version_1(text: str, op: str) -> CaseData:
    """A row of a version 1 store or tuning has its case only as text."""
    sizes, marks = re.subn(r"(, )?inputs=<\w+>", "", text)
    name, fields = parse_call(sizes, op, "case", "Name(size=8192)")
    return CaseData(name, "", fields, marks > 0)


def _encoded(value: Any) -> Any:
    if isinstance(value, tuple):
        return [_encoded(item) for item in value]
    if isinstance(value, torch.dtype):
        return {"dtype": str(value)}
    if value is None or type(value) in (bool, int, str) or (type(value) is float and math.isfinite(value)):
        return value
    return {"text": plain(value)}


def _decoded(value: Any) -> Any:
    if isinstance(value, list):
        items = tuple(_decoded(item) for item in value)
        return OnlyText(str(value)) if any(isinstance(item, OnlyText) for item in items) else items
    if isinstance(value, dict):
        return dtype_named(str(value.get("dtype"))) or OnlyText(str(value.get("text")))
    return value
