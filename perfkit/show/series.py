"""Picking the rows and columns that a figure or a sentence is about."""

import re
from collections.abc import Sequence
from typing import Any

import pandas as pd

from perfkit.core.results import provenance, require_columns
from perfkit.display import text
from perfkit.errors import ContractError, is_real, require_among
from perfkit.stats.contenders import BY_VARIANT, cell_text, compared_by, find_contender

Columns = str | Sequence[str]

TITLES = {
    "speedup": "speed-up (×)",
    "gb_per_s": "GB/s",
    "tflops": "TFLOPS",
    "floor_ratio": "time ÷ copy of the same bytes",
    "kv_len": "context",
    "q_len": "query tokens",
    "topk": "top-k",
}
_UNITS = {"kv_len": "tokens", "topk": "keys", "page_size": "tokens", "batch": "requests", "rank": "axes"}


def title(column: str) -> str:
    return TITLES.get(column, re.sub(r"_us$", " (µs)", column).replace("_", " "))


def axis_title(column: str) -> str:
    return f"{title(column)} ({_UNITS[column]})" if column in _UNITS else title(column)


def mention(column: str, value: Any) -> str:
    """A value that can stand alone: a number gets its column's title."""
    if pd.isna(value) is True:
        return f"no {title(column)}"
    return value if isinstance(value, str) else f"{title(column)} {text(value)}"


def listed(column: pd.Series) -> str:
    """Return the column's distinct texts as a list in words."""
    return ", ".join(column.dropna().unique())


def is_predicted(rows: pd.DataFrame) -> pd.Series:
    return rows.reindex(columns=["origin"])["origin"] == "predicted"


def origin_of(rows: pd.DataFrame) -> str:
    """Where the numbers came from. Predictions name no device, and say how many no timing supports."""
    parts, predicted = [provenance(rows[~is_predicted(rows)])], rows[is_predicted(rows)]
    if len(predicted):
        doubtful = len(predicted) - predicted.reindex(columns=["calibrated"])["calibrated"].eq(True).sum()
        share = "" if doubtful == len(predicted) else f"{doubtful} of {len(predicted)} "
        chips = " and ".join(predicted["chip"].unique())
        parts.append(f"predicted for {chips}" + (f", {share}uncalibrated" if doubtful else ""))
    return "; ".join(filter(None, parts))


def require_prediction(op: str, prediction: object) -> None:
    # Importing the class would load torch, which figures of a profile do without.
    if not hasattr(prediction, "fixed_us") or isinstance(prediction, pd.DataFrame | pd.Series):
        raise ContractError(op, "prediction", type(prediction), "expected what pk.predict returns")


def rows_of(op: str, comparison: pd.DataFrame, variant: object) -> pd.DataFrame:
    """Return a variant's rows of `pk.compare`'s table, or with `by`, a value's. `contender` has its name."""
    require_columns(op, comparison, ["variant"])
    if "verdict" not in comparison:
        raise ContractError(
            op, "comparison", "no column 'verdict'", "expected the table of pk.compare(results)"
        )
    by = compared_by(comparison)
    rows = comparison.assign(contender=comparison["variant"]) if by == BY_VARIANT else comparison
    names = list(rows["contender"].unique())
    name = find_contender(by, variant, names)
    label = cell_text(variant)
    if name not in names and label in set(rows["variant"]):
        return rows[(rows["variant"] == label) & (rows["contender"] != rows["baseline"])]
    require_among(op, "variant", name, names)
    return rows[rows["contender"] == name]


def require_numbers(op: str, rows: pd.DataFrame, x: str) -> None:
    for value in rows[x]:
        if not is_real(value):
            raise ContractError(
                op, "x", x, f"expected a column of numbers, got {value!r}; plot.bars takes any"
            )


def points(
    op: str,
    results: pd.DataFrame,
    y: str,
    *keys: str,
    by: Columns = (),
    distinct: bool = True,
    apart: bool = False,
) -> pd.DataFrame:
    """The rows that have a `y`, with a label in `series`. A key is a column or a tiling field.

    With `distinct`, rows that fall on one point raise an error, since averaging would invent a number.
    With `apart`, rows of different origins, devices or chips never share a series.
    """
    by = [by] if isinstance(by, str) else list(by)
    require_columns(op, results, [y])
    rows = results.dropna(subset=y).reset_index(drop=True)
    if rows.empty:
        return rows.reindex(columns=list(dict.fromkeys([*rows, *keys, "series"])))
    if "tiling" in rows:
        fields = pd.DataFrame(list(rows["tiling"]))
        rows = rows.join(fields[[name for name in fields if name in (*keys, *by) and name not in rows]])
    require_columns(op, rows, [*keys, *by])
    # A missing number is some other case's or variant's field. A missing word is a setting, like quant=None.
    for key in keys:
        is_word = not rows[key].dropna().map(is_real).any()
        rows = (
            rows.assign(**{key: rows[key].astype(object).fillna("none")})
            if is_word
            else rows.dropna(subset=key)
        )
    # In a table of pk.compare(by=...), several rows of one variant can be at one point.
    if "contender" in rows and "variant" in by and rows[[*keys, *by]].map(str).duplicated().any():
        by.append("contender")
    by += _sources(rows, by, keys) if apart else []
    rows["series"] = [_label(row, by) for row in rows.to_dict("records")]
    clashing = rows[rows.duplicated([*keys, "series"], keep=False)]
    if distinct and len(clashing):
        columns = [*keys, *by]
        reason = f"expected one row for each {' and '.join(columns)}; filter the table, or name more columns"
        raise ContractError(op, "results", clashing[columns].iloc[0].to_dict(), reason)
    return rows


def _sources(rows: pd.DataFrame, by: Sequence[str], keys: Sequence[str]) -> list[str]:
    """The fewest columns that tell the rows' sources apart. A source along an axis is apart already."""
    names, count = list[str](), 1
    for name in ("origin", "device", "chip") if {"device", "chip"}.isdisjoint(keys) else ("origin",):
        if name in rows and (finer := len(rows[[*names, name]].drop_duplicates())) > count:
            names, count = [*names, name], finer
    return [name for name in names if name not in by]


def _label(row: dict[str, Any], by: Sequence[str]) -> str:
    known = [name for name in by if pd.isna(row[name]) is not True and row[name] != ""]
    return ", ".join(mention(name, row[name]) for name in known) or (f"no {', '.join(by)}" if by else "")
