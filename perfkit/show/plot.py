"""Figures of results and profiles. Each takes `ax=`, returns it, and says where its numbers came from."""

import math
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.colors import LogNorm
from matplotlib.patches import Rectangle
from matplotlib.ticker import FuncFormatter, LogLocator, MaxNLocator, NullFormatter

from perfkit.display import text
from perfkit.errors import is_real
from perfkit.show.ascend_plots import parity, predicted_pipes, roofline
from perfkit.show.labels import factor_text
from perfkit.show.profile_plots import core_balance, pipes, step_time, timeline
from perfkit.show.series import (
    SERIES,
    Columns,
    axis_title,
    listed,
    missing_flops,
    origin_of,
    points,
    require_numbers,
    rows_of,
    short_size,
)
from perfkit.show.style import (
    BESIDE,
    finish,
    interval,
    legend,
    looks,
    name_columns,
    name_rows,
    new_axes,
    new_panels,
    speedup_bar,
)
from perfkit.show.tuning_plots import field_importance, tiling_map
from perfkit.stats.host_time import host_time_note

__all__ = [
    "bars", "core_balance", "field_importance", "panels", "parity", "pipes", "predicted_pipes", "roofline",
    "scaling", "speedup_map", "step_time", "tiling_map", "timeline",
]  # fmt: skip

_MARKS = {"faster": "", "slower": "", "same": " =", "unclear": " ?"}


def panels(columns: int, rows: int = 1) -> list[Axes]:
    """Return axes side by side, to pass as `ax=`.

    Args:
        columns: How many there are in a row.
        rows: How many rows there are.
    """
    return new_panels(4.8, 3.8, columns, rows)


def scaling(
    results: pd.DataFrame, x: str, y: str = "time_us", by: Columns = "variant", ax: Axes | None = None
) -> Axes:
    """Draw a curve of `y` against `x` for each series, with its interval.

    Args:
        results: A results table.
        x: A column of numbers, or a tiling field.
        y: The column of values, such as "time_us", "gb_per_s", "tflops" or "speedup".
        by: The column or columns that name a series.
        ax: The axes to draw on. Unset, a new figure is made.
    """
    rows = points("plot.scaling", results, y, x, by=by, split_sources=True)
    require_numbers("plot.scaling", rows, x)
    ax = ax or new_axes(7, 4)
    for label, series, look in looks(rows, by):
        series = series.sort_values(x)
        ax.plot(series[x], series[y], markersize=5, label=label, **look.line)
        lo, hi = interval(series, y)
        ax.fill_between(
            series[x], lo, hi, color=look.colour, alpha=0.07 if look.is_predicted else 0.2, linewidth=0
        )
        if len(series) == 1:  # A band of one point has no width.
            ax.vlines(series[x], lo, hi, color=look.colour, linewidth=0.8)
    if len(rows):
        if _spans(rows[x], 8):
            ax.set_xscale("log", base=2)
        else:
            ax.locator_params("x", integer=bool((rows[x] % 1 == 0).all()))
        ax.xaxis.set_major_formatter(FuncFormatter(lambda value, _: short_size(value)))
        if rows[x].nunique() <= 9:
            ax.set_xticks(rows[x].unique())
        _scale_values(ax, "y", rows[y], log_from=4 if ax.get_xscale() == "log" else 15)
        if rows[SERIES].ne("").any():
            legend(ax, ax.lines, **BESIDE if len(ax.lines) > 4 else {})
    ax.grid(alpha=0.25)
    return _finish(ax, rows, axis_title(x, rows), axis_title(y, rows), missing_flops(results, x, y))


def bars(
    results: pd.DataFrame, x: str, y: str = "time_us", by: Columns = "variant", ax: Axes | None = None
) -> Axes:
    """Draw a group of bars of `y` for each value of `x`, with intervals.

    Args:
        results: A results table.
        x: Any column, or a tiling field.
        y: The column of values, such as "time_us", "gb_per_s", "tflops" or "speedup".
        by: The column or columns that name a series.
        ax: The axes to draw on. Unset, a new figure is made.
    """
    rows = points("plot.bars", results, y, x, by=by, split_sources=True)
    positions = {value: position for position, value in enumerate(rows[x].unique())}
    # If no two series share a value of `x`, each group has one bar.
    slots = 1 if rows[x].is_unique else max(1, rows[SERIES].nunique())
    ax = ax or new_axes(8, 1.6 + 0.2 * len(rows))
    height = 0.8 / slots
    drawn = []
    for number, (label, series, look) in enumerate(looks(rows, by)):
        errors = [abs(end - series[y]) for end in interval(series, y)]
        centres = [positions[value] - 0.4 + height * (number % slots + 0.5) for value in series[x]]
        style: dict[str, Any] = look.bar | {"error_kw": {"linewidth": 0.8, "ecolor": "#555555"}}
        drawn.append(ax.barh(centres, series[y], 0.9 * height, xerr=errors, label=label, **style))
    name_rows(ax, [text(value) for value in positions])
    ax.invert_yaxis()
    if len(rows):
        # A bar's length means nothing on a logarithmic axis.
        _scale_values(ax, "x", rows[y], log_from=math.inf)
        # The axis already names the series where they are its values.
        if not rows[SERIES].equals(rows[x].astype(rows[SERIES].dtype)):
            legend(ax, drawn, **BESIDE)
    ax.grid(axis="x", alpha=0.25)
    are_names = all(isinstance(value, str) for value in positions)
    return _finish(
        ax, rows, axis_title(y, rows), "" if are_names else axis_title(x, rows), missing_flops(results, x, y)
    )


def speedup_map(comparison: pd.DataFrame, variant: Any, x: str, y: str, ax: Axes | None = None) -> Axes:
    """Draw where `variant` is faster than its baseline. Only a cell with a clear winner has a colour.

    Args:
        comparison: The table of `pk.compare`.
        variant: A variant, its function or its label. For a table made with `by`, a value of that column.
        x: The column or tiling field that goes across.
        y: The column or tiling field that goes down.
        ax: The axes to draw on. Unset, a new figure is made.
    """
    rows = points("plot.speedup_map", rows_of("plot.speedup_map", comparison, variant), "speedup", x, y)
    across = sorted(rows[x].unique(), key=lambda value: value if is_real(value) else 0)
    down = list(rows[y].unique())
    ax = ax or new_axes(3.5 + 0.75 * len(across), 1.8 + 0.4 * len(down))
    subject = ""
    if len(rows):
        largest_factor = max(2, rows["speedup"].max(), 1 / rows["speedup"].min())
        shades = np.full((len(down), len(across)), np.nan)
        for row in rows.to_dict("records"):
            line, column = down.index(row[y]), across.index(row[x])
            shade = shades[line, column] = 1 if _MARKS[row["verdict"]] else row["speedup"]
            text_colour = "white" if abs(np.log(shade)) > 0.6 * np.log(largest_factor) else "black"
            ax.text(
                column,
                line,
                f"{factor_text(row['speedup'])}×{_MARKS[row['verdict']]}",
                ha="center",
                va="center",
                color=text_colour,
                fontsize=9,
            )
            if row.get("origin") == "predicted":
                corner = column - 0.45, line - 0.42
                ax.add_patch(Rectangle(corner, 0.9, 0.84, fill=False, linestyle="--", edgecolor=text_colour))
        image = ax.imshow(
            shades, cmap="RdBu", norm=LogNorm(1 / largest_factor, largest_factor), aspect="auto"
        )
        speedup_bar(ax, image, largest_factor, label="speed-up")
        subject = f": speed-up of {listed(rows['contender'])} over {listed(rows['baseline'])}"
    name_rows(ax, [short_size(value) for value in down])
    name_columns(ax, [short_size(value) for value in across])
    return _finish(
        ax,
        rows,
        f"{axis_title(x, rows)}      (= same, ? unclear)",
        axis_title(y, rows),
        missing_flops(comparison, x, y),
        subject,
    )


def _finish(ax: Axes, rows: pd.DataFrame, xlabel: str, ylabel: str, note: str, subject: str = "") -> Axes:
    if rows.empty:
        ax.set(xticks=[], yticks=[])
        lines = [note or "nothing was timed"]
    else:
        lines = [listed(rows["op"]) + subject, origin_of(rows), host_time_note(rows), note]
    return finish(ax, "\n".join(filter(None, lines)), xlabel, ylabel)


def _scale_values(ax: Axes, which: str, values: pd.Series, log_from: float) -> None:
    axis = getattr(ax, f"{which}axis")
    if _spans(values, log_from):
        ax.set(**{f"{which}scale": "log"})
        axis.set_major_locator(LogLocator(subs=(1,) if _spans(values, 200) else (1, 2, 5)))
        axis.set_minor_formatter(NullFormatter())
    else:
        ax.set(**{f"{which}lim": (0, 1.08 * ax.dataLim.max["xy".index(which)] or None)})
        axis.set_major_locator(MaxNLocator(5, steps=[1, 2, 5, 10]))
    axis.set_major_formatter(FuncFormatter(lambda value, _: text(value)))


def _spans(values: pd.Series, ratio: float) -> bool:
    return bool(values.min() > 0 and values.max() >= ratio * values.min())
