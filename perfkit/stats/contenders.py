"""The names of what `pk.compare` sets against each other: variants, or the values of other columns."""

from collections.abc import Sequence
from typing import Any

import pandas as pd

from perfkit.errors import is_real
from perfkit.privacy import masked

BY_VARIANT = ["variant"]


def cell_text(value: Any) -> str:
    """Return a cell as text that is equal for equal values, whatever type pandas gave the column."""
    # A Variant has a label. Importing the class would load torch, which figures of a profile do without.
    value = getattr(value, "label", value)
    if isinstance(value, list | tuple):
        return str(tuple(value))
    if pd.isna(value) is True:
        return "None"
    return str(int(value)) if is_real(value) and float(value).is_integer() else str(value)


def contender_name(by: Sequence[str], values: Sequence[Any]) -> str:
    """Return the name of the rows with these values: `int8`, `kv_len=4096` or `pipeline (tiled)`."""
    first, *rest = (
        cell_text(value) if _is_word(value) else f"{column}={cell_text(value)}"
        for column, value in zip(by, values, strict=True)
    )
    return f"{first} ({', '.join(rest)})" if rest else first


def find_contender(by: Sequence[str], given: Any, names: Sequence[str]) -> str:
    """Return the name that a user means by a value, by a tuple of one for each column, or by a name.

    The result is not in `names` if nothing matches.
    """
    values = given if len(by) > 1 and isinstance(given, list | tuple) else [given]
    name = contender_name(by, values) if len(values) == len(by) else cell_text(given)
    if name in names:
        return name
    # A table that was loaded from a file has masked names.
    return next((other for other in names if masked(other) == masked(name)), name)


def compared_by(comparison: pd.DataFrame) -> list[str]:
    """Return the `by` that a table of `pk.compare` was made with."""
    used = comparison.reindex(columns=["compared_by"])["compared_by"].dropna()
    return used.iloc[0].split(", ") if len(used) else BY_VARIANT


def _is_word(value: Any) -> bool:
    return isinstance(getattr(value, "label", value), str)
