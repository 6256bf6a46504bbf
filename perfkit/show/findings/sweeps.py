"""How times change along a sweep."""

import pandas as pd

from perfkit.display import text
from perfkit.errors import as_list
from perfkit.show.findings.prose import NOTHING, Finding
from perfkit.show.series import (
    SERIES,
    Columns,
    mention,
    missing_flops,
    origin_of,
    points,
    require_numbers,
    title,
)


def growth(results: pd.DataFrame, x: str, by: Columns = "variant") -> Finding:
    """Say by what factor each series' time changes from its smallest `x` to its largest.

    Args:
        results: A results table.
        x: A column of numbers, or a tiling field.
        by: The column or columns that name a series.
    """
    rows = points("findings.growth", results, "time_us", x, by=by)
    require_numbers("findings.growth", rows, x)
    spans: dict[str, list[str]] = {}
    for label, series in rows.groupby(SERIES, sort=False):
        first, last = series.loc[series[x].idxmin()], series.loc[series[x].idxmax()]
        span = f"From {title(x)} {text(first[x])} to {text(last[x])}, time is multiplied by"
        spans.setdefault(span, []).append(f"{last['time_us'] / first['time_us']:.2f} for {label}")
    # A series of several columns has commas in its label.
    separator = "; " if len(as_list(by)) > 1 or any(", " in label for label in rows[SERIES]) else ", "
    return Finding(" ".join(f"{span} {separator.join(parts)}." for span, parts in spans.items()) or NOTHING)


def extremes(results: pd.DataFrame, x: str, y: str = "time_us", by: Columns = "variant") -> Finding:
    """Say each series' lowest and highest `y`, and at which `x` they are.

    Args:
        results: A results table.
        x: Any column, or a tiling field.
        y: The column of values.
        by: The column or columns that name a series.
    """
    lines = []
    for label, series in points("findings.extremes", results, y, x, by=by).groupby(SERIES, sort=False):
        ends = (
            f"{text(series[y][row])} ({mention(x, series[x][row])})"
            for row in (series[y].idxmin(), series[y].idxmax())
        )
        lines.append(f"{f'For {label}' if label else 'Overall'}, {title(y)} runs from {' to '.join(ends)}.")
    if note := missing_flops(results, x, y):
        lines.append(note)
    return Finding(" ".join(lines) or NOTHING)


def steps(results: pd.DataFrame, x: str, by: Columns = "variant") -> Finding:
    """Say where each series' time rises most from one `x` to the next.

    Args:
        results: A results table.
        x: A column of numbers, or a tiling field.
        by: The column or columns that name a series.
    """
    rows = points("findings.steps", results, "time_us", x, by=by)
    require_numbers("findings.steps", rows, x)
    lines = []
    for label, series in rows.sort_values(x).groupby(SERIES, sort=False):
        if len(series) > 1:
            rises = series["time_us"] / series["time_us"].shift()
            at = rises.idxmax()
            span = f"{title(x)} {text(series[x].shift()[at])} to {text(series[x][at])}"
            lines.append(
                f"For {label}, the largest step is {rises[at]:.2f}×, from {span} ({origin_of(series)})."
            )
    return Finding(" ".join(lines) or NOTHING)
