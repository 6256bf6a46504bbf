"""Showing the table of `Profile.diagnose`: naming what each row is about, and fitting it on a page."""

import html
from typing import Any

import pandas as pd
from pandas.api.types import is_float_dtype, is_string_dtype

from perfkit.display import text, without_maths
from perfkit.privacy import fully_masked

COLUMNS = [
    *("capture", "device", "op", "input_shapes", "input_dtypes", "calls", "total_us", "share"),
    *("limit", "evidence", "advice", "origin"),
]
CONVERSIONS_LIMIT = "casts and transposes"
_SHOWN_ROWS = 20
_LEAST_INPUTS = 2
_CELL_STYLE = "text-align: left; vertical-align: top; overflow-wrap: anywhere"


class Diagnosis(pd.DataFrame):
    """A DataFrame that a notebook shows with its whole evidence and advice."""

    @property
    def _constructor(self) -> type["Diagnosis"]:
        return Diagnosis

    def _repr_html_(self) -> str | None:
        has_all_columns = list(self.columns) == COLUMNS and len(self) > 0
        if not (has_all_columns and is_float_dtype(self["share"]) and is_string_dtype(self["advice"])):
            # This table was derived from a diagnosis, so show it as it is.
            with pd.option_context("display.max_colwidth", None):
                return pd.DataFrame(self)._repr_html_()
        shown = self.head(_SHOWN_ROWS).to_dict("records")
        rows = "".join(_html_row(row, subject_of(row, self)) for row in shown)
        note = f"<p>The first {len(shown)} of {len(self):,} rows.</p>" if len(shown) < len(self) else ""
        return without_maths(f'<table style="table-layout: fixed; width: 100%">{rows}</table>{note}')


def subject_of(row: dict[Any, Any], diagnosis: pd.DataFrame) -> str:
    """Return a row's operator, with as much of its inputs as tells it from the table's other rows."""
    if pd.isna(row["op"]):
        return ""
    if row.get("limit") == CONVERSIONS_LIMIT:
        return f"Around {row['op']}"
    if pd.isna(row["input_shapes"]) or not (inputs := _inputs(row["input_shapes"])):
        return str(row["op"])
    same_op = diagnosis[diagnosis["op"].isin([row["op"]])]
    others = [other for other in map(_inputs, same_op["input_shapes"].dropna()) if other != inputs]
    count = _LEAST_INPUTS
    while count < len(inputs) and any(other[:count] == inputs[:count] for other in others):
        count += 1
    described = ", ".join(inputs[:count]) + (", …" if count < len(inputs) else "")
    if same_op.loc[same_op["input_shapes"].isin([row["input_shapes"]]), "input_dtypes"].nunique() > 1:
        described += f"; {row['input_dtypes']}"
    return f"{row['op']} ({described})"


def place_of(row: dict[Any, Any]) -> str:
    """Return a row's capture and device, as far as it has them."""
    return " on ".join(fully_masked(row[name]) for name in ("capture", "device") if pd.notna(row[name]))


def _inputs(shapes: str) -> list[str]:
    return [shape.replace(",", "×") for shape in shapes.split(";") if shape]


def _html_row(row: dict[Any, Any], subject: str) -> str:
    cost = f"{text(row['total_us'])} µs" if pd.notna(row["total_us"]) else ""
    share = f"{row['share']:.0%} of compute time" if pd.notna(row["share"]) else ""
    calls = f"{row['calls']:,} call(s)" if pd.notna(row["calls"]) else ""
    origin = "" if row["origin"] == "profile" else f"[{row['origin']}]"
    amounts = ", ".join(filter(None, [cost, share, calls]))
    left = _html_cell(subject or "No single kernel", amounts, f"{place_of(row)} {origin}", width="40%")
    right = _html_cell(row["limit"], f"Evidence: {row['evidence']}.", row["advice"], width="60%")
    return f"<tr>{left}{right}</tr>"


def _html_cell(heading: str, *lines: str, width: str) -> str:
    body = "".join(f"<br>{html.escape(line)}" for line in lines if line)
    return f'<td style="{_CELL_STYLE}; width: {width}"><b>{html.escape(heading)}</b>{body}</td>'
