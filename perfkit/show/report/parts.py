"""The blocks and parts of a report, for any format. A block of prose is a plain string."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import pandas as pd
from matplotlib.axes import Axes

from perfkit.core.results import Status, conditions_among

MOST_ROWS = 64


@dataclass(frozen=True)
class Figure:
    caption: str
    draw: Callable[[], Axes]


@dataclass(frozen=True)
class Table:
    """The page has the first rows of `shown`, or else of `rows`. The CSV file has all of `rows`."""

    name: str
    rows: pd.DataFrame
    shown: pd.DataFrame | None = None
    most_rows: int = 20


@dataclass(frozen=True)
class Code:
    source: str

    def _repr_markdown_(self) -> str:
        return f"{self.fence}python\n{self.source}\n{self.fence}"

    @property
    def fence(self) -> str:
        """The Markdown fence. It is longer than any run of backticks in the source."""
        fence = "```"
        while fence in self.source:
            fence += "`"
        return fence


Block = str | Figure | Table | Code


@dataclass(frozen=True)
class Part:
    """Numbers that belong together, and what they add to each section."""

    title: str
    finding: Sequence[str]
    figures: Sequence[Figure] = ()
    tables: Sequence[Block] = ()
    accuracy: Sequence[Block] = ()
    untimed: Sequence[Block] = ()
    environment: Sequence[Block] = ()
    code: Sequence[Block] = ()


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def accuracy(rows: pd.DataFrame) -> list[Block]:
    checked = rows[rows["max_error"].notna() | (rows["status"] == Status.WRONG)]
    if checked.empty:
        return ["No result was checked, since nothing ran."]
    states = {state.value: checked["status"] == state for state in (Status.OK, Status.WRONG)}
    table = checked.assign(**states).groupby("variant", sort=False)
    totals = table.agg(passed=("ok", "sum"), wrong=("wrong", "sum"), largest_error=("max_error", "max"))
    return [
        "Each result was checked against the reference before it was timed. Errors are scaled.",
        Table("accuracy", totals.sort_values(["wrong", "largest_error"], ascending=False).reset_index()),
    ]


def untimed(rows: pd.DataFrame) -> list[Block]:
    lost = rows.loc[rows["status"] != Status.OK, ["status", "variant", "reason", "case"]]
    if lost.empty:
        return ["None."]
    causes = lost.groupby(["status", "variant", "reason"], dropna=False)["case"]
    shown = causes.agg(rows="size", first_case="first").reset_index()
    # Skipped rows come last, so that a thousand of them cannot hide one wrong result.
    order = [Status.WRONG, Status.FAILED, Status.REJECTED, Status.SKIPPED]
    return [Table("untimed", lost, shown.sort_values("status", key=lambda column: column.map(order.index)))]


def environment(rows: pd.DataFrame) -> list[Block]:
    names = conditions_among(rows)
    values = {name: [value for value in rows[name].dropna().unique() if value != ""] for name in names}
    listed = [
        (name, ", ".join(f"{value:g}" if isinstance(value, float) else str(value) for value in distinct))
        for name, distinct in values.items()
        if distinct
    ]
    return [Table("environment", pd.DataFrame(listed, columns=["setting", "value"]))] if listed else []
