"""The blocks and parts of a report, for any format. A block of prose is a plain string."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import pandas as pd
from matplotlib.axes import Axes

from perfkit.core.results import Status, conditions_among, scaled_errors
from perfkit.show import findings
from perfkit.show.report.causes import causes, some_labels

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


def status(rows: pd.DataFrame) -> list[str]:
    """Return the end of a finding: where the numbers came from, and how many rows have no time."""
    lines = []
    if len(wrong := rows[rows["status"] == Status.WRONG]):
        lines.append(f"Wrong results, which are neither timed nor compared, came from {some_labels(wrong)}.")
    summary = [findings.status(rows).splitlines()[0]]
    if len(lost := rows["status"][rows["status"] != Status.OK].value_counts()):
        summary.append(f"Rows with no time: {', '.join(f'{n:,} {state}' for state, n in lost.items())}.")
    return [*lines, " ".join([*summary, *_only_cause(rows)])]


def _only_cause(rows: pd.DataFrame) -> list[str]:
    """Return the cause that belongs in the finding: one that left no row with a time."""
    listed = [] if (rows["status"] == Status.OK).any() else causes(rows)
    return listed if len(listed) == 1 else []


def results(rows: pd.DataFrame, shown: pd.DataFrame) -> Table:
    return Table("results", rows.drop(columns="baseline_row", errors="ignore"), shown, MOST_ROWS)


def accuracy(rows: pd.DataFrame) -> list[Block]:
    checked = rows[rows["max_error"].notna() | (rows["status"] == Status.WRONG)]
    if checked.empty:
        return ["No result was checked, since nothing ran."]
    states = {state.value: checked["status"] == state for state in (Status.OK, Status.WRONG)}
    errors = scaled_errors(checked)
    table = checked.assign(**states, error=errors, wrong_error=errors[states["wrong"]]).groupby(
        "variant", sort=False
    )
    totals = table.agg(passed=("ok", "sum"), wrong=("wrong", "sum"), largest_error=("error", "max"))
    # The error of the rows that passed must not stand for a variant that was wrong.
    is_unknown = (totals["wrong"] > 0) & table["wrong_error"].max().isna()
    totals["largest_error"] = totals["largest_error"].mask(is_unknown)
    note = "Each result was checked against the reference before it was timed. Errors are scaled."
    if (states["wrong"] & errors.isna()).any():
        note += " Some wrong results have no largest error: see their causes."
    elif states["wrong"].any():
        note += " The largest includes wrong results."
    return [
        note,
        Table("accuracy", totals.sort_values(["wrong", "largest_error"], ascending=False).reset_index()),
    ]


def untimed(rows: pd.DataFrame) -> list[Block]:
    lost = rows.loc[rows["status"] != Status.OK, ["status", "variant", "reason", "case"]]
    if lost.empty:
        return ["None."]
    shown = lost.groupby(["status", "variant"], sort=False).size().reset_index(name="rows")
    return [*([] if _only_cause(rows) else causes(rows)), Table("untimed", lost, shown)]


def about_speedups(judged: pd.DataFrame, min_effect: float) -> str:
    """Return the note above a table of speed-ups."""
    note = "Faster or slower means that the whole interval, from lo to hi, is beyond "
    note += f"min_effect, which is {100 * min_effect:g}%."
    if (judged["origin"] == "measured").any():
        note += (
            " A speed-up is the median of paired ratios, one for each round, without the rounds that waited "
            "for a core. With noisy samples it differs from the ratio of the two times."
        )
    return note


def environment(rows: pd.DataFrame) -> list[Block]:
    names = conditions_among(rows)
    values = {name: [value for value in rows[name].dropna().unique() if value != ""] for name in names}
    listed = [
        (name, ", ".join(f"{value:g}" if isinstance(value, float) else str(value) for value in distinct))
        for name, distinct in values.items()
        if distinct
    ]
    return [Table("environment", pd.DataFrame(listed, columns=["setting", "value"]))] if listed else []
