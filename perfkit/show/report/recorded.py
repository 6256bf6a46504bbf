"""Read back the cases and variants that a table records. No text from the table is run."""

import dataclasses
import keyword
import math
import re
from collections.abc import Iterable
from typing import Any, NamedTuple

import pandas as pd
import torch

from perfkit.core.case import Case
from perfkit.core.case_data import CaseData, case_data_of
from perfkit.core.registry import case_types, kernels_of
from perfkit.core.results import Row
from perfkit.core.text import parse_call
from perfkit.core.variant import Variant
from perfkit.errors import ContractError
from perfkit.stats.verdicts import MIN_EFFECT

ENV_MARK = re.compile(r"(, )?env=<[0-9a-f]{8}>")


class Recorded(NamedTuple):
    """A variant without its function, and where the function is defined, as `function_path` gives it."""

    variant: Variant
    function_path: str
    digest: str = ""
    """The row's `kernel_digest`, if it has one."""


def case_of(row: Row) -> CaseData | None:
    """Return a row's case, or None if its record is damaged."""
    try:
        return case_data_of(row, "report")
    except ContractError:
        return None


def cases_in(rows: pd.DataFrame) -> list[CaseData | None]:
    """Return each distinct case."""
    return list(map(case_of, rows.filter(["case", "case_json"]).drop_duplicates("case").to_dict("records")))


def comparison_options(rows: pd.DataFrame) -> dict[str, Any]:
    """Return the arguments of `pk.compare` that the rows of one comparison record, except the baseline."""
    row = rows.iloc[0]
    options = {"min_effect": MIN_EFFECT if pd.isna(row.get("min_effect")) else float(row["min_effect"])}
    columns = {name: row.get(f"compared_{name}") for name in ("by", "at")}
    return options | {name: text.split(", ") for name, text in columns.items() if isinstance(text, str)}


def class_of(case: CaseData) -> type[Case] | None:
    """Return the class with the case's name, if this process has one."""
    return case_types().get(case.type_name)


def case_columns_in(rows: pd.DataFrame) -> list[str]:
    """Return the columns that describe the rows' cases: their fields, and what their classes derive."""
    names: dict[str, Any] = {}
    for case in filter(None, cases_in(rows)):
        if case_type := class_of(case):
            names |= dict.fromkeys(
                [*(field.name for field in dataclasses.fields(case_type)), *case_type.derived]
            )
        names |= case.fields
    return [name for name in names if name in rows]


def variants_in(rows: pd.DataFrame) -> dict[str, Recorded | None]:
    """Return the variants by label. One with an `env`, or a tiling value that is no literal, gives None."""
    registered = registered_names(filter(None, cases_in(rows)))
    variants: dict[str, Recorded | None] = {}
    for row in (
        rows.filter(["variant", "definition", "function", "origin"]).drop_duplicates().to_dict("records")
    ):
        label = row["variant"]
        recorded = None if ENV_MARK.search(str(row.get("definition", label))) else variant_of(row, registered)
        # A label that had two meanings cannot be measured again.
        variants[label] = recorded if variants.get(label, recorded) == recorded else None
    return variants


def registered_names(cases: Iterable[CaseData]) -> set[str]:
    """Return the names of the kernels that this process has for the cases."""
    classes = set(filter(None, map(class_of, cases)))
    return {"reference", *(kernel.name for case_type in classes for kernel in kernels_of(case_type))}


def variant_of(row: Row, registered: set[str]) -> Recorded | None:
    """Return a row's variant without its `env`, or None if a tiling value is no literal."""
    definition = row["definition"] if isinstance(row.get("definition"), str) else row["variant"]
    definition = ENV_MARK.sub("", str(definition)).removesuffix("()")
    name, bracket, overrides = definition.partition("(")
    try:
        _, tiling = parse_call(f"variant{bracket}{overrides}", "report", "variant", "")
        variant = Variant(name, label=row["variant"], **tiling)
    except (ContractError, TypeError):
        return None
    if not are_literals(tiling) or variant.definition != definition:
        return None
    if isinstance(row.get("function"), str):
        digest = row.get("kernel_digest")
        return Recorded(variant, row["function"], digest if isinstance(digest, str) else "")
    # This row does not say whether it was a function. A prediction is always of a registered kernel.
    is_registered = name in registered or row.get("origin") == "predicted"
    return Recorded(variant, "" if is_registered else name)


def is_name(text: str) -> bool:
    return text.isidentifier() and not keyword.iskeyword(text)


def are_literals(keywords: dict[str, Any]) -> bool:
    """Return whether these can be written as `name=value` in a script, and do nothing there but be values."""
    return all(is_name(name) and _is_literal(value) for name, value in keywords.items())


def _is_literal(value: Any) -> bool:
    if isinstance(value, tuple | list):
        return all(map(_is_literal, value))
    if isinstance(value, dict):
        return _is_literal(list(value.items()))
    if isinstance(value, float):
        return math.isfinite(value)
    return value is None or isinstance(value, int | str | torch.dtype)
