"""Select the rows and columns for a figure or a sentence, and name them."""

import re
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from perfkit.core.results import provenance, require_columns
from perfkit.core.variant import flat_tiling
from perfkit.display import text
from perfkit.errors import ContractError, as_list, is_real, require_among
from perfkit.plain import json_object
from perfkit.stats.contenders import BY_VARIANT, cell_text, compared_by, find_contender

Columns = str | Sequence[str]

# The column that `points` adds. With the space, no field of a case can have this name.
SERIES = "series label"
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


def axis_title(column: str, rows: pd.DataFrame) -> str:
    """Return a column's title with its unit. A user's field gets no unit: their `rank` may not count axes."""
    if column not in _UNITS:
        return title(column)
    modules = {str(case["module"]) for case in _recorded_cases(rows) if "module" in case}
    is_built_in = all(module.startswith("perfkit.") for module in modules)
    return f"{title(column)} ({_UNITS[column]})" if is_built_in else title(column)


def mention(column: str, value: Any) -> str:
    """Return a value as text for a sentence. A number comes after its column's title."""
    if pd.isna(value) is True:
        return f"no {title(column)}"
    return value if isinstance(value, str) else f"{title(column)} {text(value)}"


def short_size(value: Any) -> str:
    """Return a size in short form: 32K for 32768."""
    for unit, size in (("M", 2**20), ("K", 2**10)):
        if is_real(value) and value and value % size == 0:
            return f"{text(value // size)}{unit}"
    return text(value)


def listed(column: pd.Series) -> str:
    """Return the column's distinct texts, with commas between them."""
    return ", ".join(column.dropna().unique())


def is_predicted(rows: pd.DataFrame) -> pd.Series:
    return rows.reindex(columns=["origin"])["origin"] == "predicted"


def origin_of(rows: pd.DataFrame) -> str:
    """Return where the numbers came from. For predictions, say the chip and how many are uncalibrated."""
    parts = [provenance(rows[~is_predicted(rows)])]
    predicted = rows[is_predicted(rows)]
    if len(predicted):
        calibrated = predicted.reindex(columns=["calibrated"])["calibrated"].eq(True).sum()
        uncalibrated = len(predicted) - calibrated
        share = f"{uncalibrated} of {len(predicted)} " if calibrated else ""
        chips = " and ".join(predicted["chip"].unique())
        parts.append(f"predicted for {chips}" + (f", {share}uncalibrated" if uncalibrated else ""))
    return "; ".join(filter(None, parts))


def missing_flops(results: pd.DataFrame, *columns: str) -> str:
    """Return a sentence that names the operators with no FLOP count, if one of `columns` needs it."""
    if {"flops", "tflops"}.isdisjoint(columns) or not {"op", "flops", "time_us"} <= set(results):
        return ""
    operators = listed(results.loc[results["time_us"].notna() & results["flops"].isna(), "op"])
    if not operators:
        return ""
    return f"Left out, with no FLOP count: {operators}. Give flops= to pk.operator, or define Case.flops."


def require_prediction(op: str, prediction: object) -> None:
    # Importing the class would load torch, which figures of a profile do not need.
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
    if callable(variant):
        variant = getattr(variant, "__name__", variant)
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
    split_sources: bool = False,
) -> pd.DataFrame:
    """Return the rows that have a `y`, with the label of each row's series in the column `SERIES`.

    Args:
        op: The public function, for errors.
        results: A results table.
        y: The column of values.
        keys: The columns or tiling fields that give a point's position.
        by: The columns or tiling fields that name a series.
        distinct: Raise if two rows are at one point, since their average was never measured.
        split_sources: Give rows of different origins, devices or chips different series.
    """
    by = as_list(by)
    require_columns(op, results, [y])
    if "press" in results and "press" not in (*keys, *by):
        # The panel measures its baseline again at each press.
        newest = results.groupby(["case", "variant"])["press"].transform("max")
        results = results[~(results["press"] < newest).to_numpy()]
    rows = _without_other_operators(results, keys).dropna(subset=y).reset_index(drop=True)
    if len(rows):
        if "tiling" in rows:
            tilings = pd.DataFrame(map(flat_tiling, rows["tiling"]))
            rows = rows.join(tilings[[name for name in tilings if name in (*keys, *by) and name not in rows]])
        require_columns(op, rows, [*keys, *by])
        for key in keys:
            # A missing number is another variant's field. A missing word is a setting, like quant=None.
            if rows[key].dropna().map(is_real).any():
                rows = rows.dropna(subset=key)
            else:
                rows = rows.assign(**{key: rows[key].astype(object).fillna("none")})
    if rows.empty:
        return rows.reindex(columns=list(dict.fromkeys([*rows, *keys, SERIES])))
    # In a table of pk.compare(by=...), several rows of one variant can be at one point.
    if "contender" in rows and "variant" in by and _has_repeats(rows, [*keys, *by]):
        by.append("contender")
    if split_sources:
        by += _source_columns(rows, by, keys)
    if _mixes_operators(rows, by, keys):
        by.insert(0, "op")
    rows[SERIES] = [_label(row, by) for row in rows.to_dict("records")]
    repeated = rows[rows.duplicated([*keys, SERIES], keep=False)]
    if distinct and len(repeated):
        columns = [*keys, *by]
        reason = f"expected one row for each {' and '.join(columns)}; filter the table, or name more columns"
        raise ContractError(op, "results", repeated[columns].iloc[0].to_dict(), reason)
    return rows


def _without_other_operators(results: pd.DataFrame, keys: Sequence[str]) -> pd.DataFrame:
    """Drop the rows that have no value in a key because it is a field of another operator."""
    fields = [case.get("fields") or () for case in _recorded_cases(results)]
    is_other = np.zeros(len(results), bool)
    for key in set(keys) & {name for names in fields for name in names} & set(results):
        lacks_field = np.array([bool(names) and key not in names for names in fields])
        is_other |= lacks_field & results[key].isna().to_numpy()
    return results[~is_other]


def _recorded_cases(rows: pd.DataFrame) -> list[dict[str, Any]]:
    """Return each row's `case_json` as a dict, which is empty for an older row. This does not load torch."""
    return [json_object(str(cell)) for cell in rows.reindex(columns=["case_json"])["case_json"]]


def _has_repeats(rows: pd.DataFrame, columns: Sequence[str]) -> bool:
    return bool(rows[list(dict.fromkeys(columns))].map(str).duplicated().any())


def _mixes_operators(rows: pd.DataFrame, by: Sequence[str], keys: Sequence[str]) -> bool:
    """Return whether one series would join two operators in a curve, or put them at one point."""
    if not (by and "op" in rows) or "op" in (*by, *keys):
        return False
    if rows["op"].groupby([rows[name].map(str) for name in by]).nunique().max() == 1:
        return False
    is_curve = any(rows[key].map(is_real).all() for key in keys)
    return is_curve or _has_repeats(rows, [*keys, *by])


def _source_columns(rows: pd.DataFrame, by: Sequence[str], keys: Sequence[str]) -> list[str]:
    """Return the fewest columns that tell the rows' sources apart. One that is on an axis is not needed."""
    names: list[str] = []
    source_count = 1
    for name in ("origin", "device", "chip") if {"device", "chip"}.isdisjoint(keys) else ("origin",):
        if name in rows and (new_count := len(rows[[*names, name]].drop_duplicates())) > source_count:
            names.append(name)
            source_count = new_count
    return [name for name in names if name not in by]


def _label(row: dict[str, Any], by: Sequence[str]) -> str:
    known = [name for name in by if pd.isna(row[name]) is not True and row[name] != ""]
    return ", ".join(mention(name, row[name]) for name in known) or (f"no {', '.join(by)}" if by else "")
