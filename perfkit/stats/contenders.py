"""The names of what `pk.compare` compares: variants, or the values of other columns."""

from collections.abc import Sequence
from typing import Any

import pandas as pd

from perfkit.core.variant import Variant
from perfkit.errors import is_real
from perfkit.plain import plain
from perfkit.privacy import masked

BY_VARIANT = ["variant"]


def cell_text(value: Any) -> str:
    """Return a cell as text that is equal for equal values, whatever type pandas gave the column."""
    if isinstance(value, Variant):
        return value.label
    if isinstance(value, list | tuple):
        return str(tuple(value))
    if pd.isna(value) is True:
        return "None"
    return str(int(value)) if is_real(value) and float(value).is_integer() else str(value)


def contender_name(by: Sequence[str], values: Sequence[Any]) -> str:
    """Return the name of the rows with these values: `int8`, `kv_len=4096` or `pipeline (tiled)`."""
    first, *rest = (
        cell_text(value) if isinstance(value, str | Variant) else f"{column}={cell_text(value)}"
        for column, value in zip(by, values, strict=True)
    )
    return f"{first} ({', '.join(rest)})" if rest else first


def find_contender(by: Sequence[str], given: Any, names: Sequence[str]) -> str:
    """Return the name that a user means by a value, by a tuple of one for each column, or by a name.

    The result is not in `names` if nothing matches.
    """
    values = given if len(by) > 1 and isinstance(given, list | tuple) else [given]
    name = cell_text(given)
    if len(values) == len(by):
        name = contender_name(by, values)
        if name not in names:
            name = contender_name(by, list(map(_as_stored, by, values)))
    if name in names:
        return name
    # A table that was loaded from a file has masked names.
    return next((other for other in names if masked(other) == masked(name)), name)


def compared_by(comparison: pd.DataFrame) -> list[str]:
    """Return the `by` that a table of `pk.compare` was made with."""
    used = comparison.reindex(columns=["compared_by"])["compared_by"].dropna()
    return used.iloc[0].split(", ") if len(used) else BY_VARIANT


def _as_stored(column: str, value: Any) -> Any:
    """Return a value as a store has it: a variant's function by its label, and a dtype or enum as text."""
    if column == "variant" and callable(value):
        return Variant(value)
    return value if isinstance(value, Variant) else plain(value)
