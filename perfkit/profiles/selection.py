"""Selecting the rows of one step, rank, capture or device."""

import re
from typing import Any

import pandas as pd

from perfkit.errors import ContractError, format_choices, is_among
from perfkit.profiles.columns import mapped
from perfkit.profiles.steps import STEP_END, step_bounds, timed_tasks

_MOST_CHOICES = 8


def with_steps(tasks: pd.DataFrame) -> pd.DataFrame:
    """Return the tasks with the step that each is counted in, and that step's end."""
    timed = timed_tasks(tasks)
    steps, groups = step_bounds(timed)
    ends_ns = pd.Series(steps["end_ns"].to_numpy()[groups], timed.index, "Int64")
    return tasks.assign(**{"step": tasks["step"].fillna(timed["step"]), STEP_END: ends_ns})


def selected(tables: dict[str, pd.DataFrame], name: str, value: Any) -> dict[str, pd.DataFrame]:
    """Return the rows of each table whose step, rank, capture or device is `value`."""
    values = {kind: _values(table, name) for kind, table in tables.items()}
    choices = sorted({choice for column in values.values() for choice in column.dropna().unique().tolist()})
    if not is_among(value, choices):
        reason = f"expected none, since this profile records no {name}"
        if len(choices) > _MOST_CHOICES:
            reason = f"expected one of {len(choices)}, from {choices[0]!r} to {choices[-1]!r}"
        elif choices:
            reason = f"expected {format_choices(choices)}"
        raise ContractError("Profile.select", name, value, reason)
    return {kind: table[values[kind].isin([value])].reset_index(drop=True) for kind, table in tables.items()}


def _values(table: pd.DataFrame, name: str) -> pd.Series:
    if name != "rank" or table.empty:
        return table[name] if name in table else pd.Series(None, table.index, object)
    ranks = mapped(table["capture"], lambda capture: _last_number(r"rank[_-]?(\d+)", capture))
    if "device" in table:
        ranks = ranks.fillna(mapped(table["device"], lambda device: _last_number(r":(\d+)", device)))
    return ranks.astype("Int64")


def _last_number(pattern: str, words: str) -> str | None:
    numbers = re.findall(pattern, words, re.IGNORECASE)
    return numbers[-1] if numbers else None
