"""Figures of results and profiles. Each takes `ax=`, returns it, and says where its numbers came from."""

import math
import textwrap
from typing import Any

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.colors import LogNorm
from matplotlib.patches import Rectangle
from matplotlib.ticker import FuncFormatter, LogLocator, MaxNLocator, NullFormatter

from perfkit.errors import is_real
from perfkit.show.ascend_plots import parity, predicted_pipes, roofline
from perfkit.show.profile_plots import core_balance, pipes, timeline
from perfkit.show.series import Columns, axis_title, listed, origin_of, points, require_numbers, rows_of, text
from perfkit.show.style import BESIDE, finish, interval, legend, looks, new_axes, plain
from perfkit.show.tuning_plots import field_importance, tiling_map

__all__ = [
    "bars", "core_balance", "field_importance", "panels", "parity", "pipes", "predicted_pipes", "roofline",
    "scaling", "speedup_map", "tiling_map", "timeline",
]  # fmt: skip

_MARKS = {"faster": "", "slower": "", "same": " =", "unclear": " ?"}


def panels(columns: int, rows: int = 1) -> list[Axes]:
    """Axes side by side, to pass as `ax=`."""
    _, axes = plt.subplots(
        rows, columns, figsize=(4.8 * columns, 3.8 * rows), layout="constrained", squeeze=False
    )
    return list(axes.flat)


def scaling(
    results: pd.DataFrame, x: str, y: str = "time_us", by: Columns = "variant", ax: Axes | None = None
) -> Axes:
    """A curve of `y` against `x` for each series, with its interval. `x` may be a tiling field."""
    rows = points("plot.scaling", results, y, x, by=by, apart=True)
    require_numbers("plot.scaling", rows, x)
    ax = ax or new_axes(7, 4)
    for label, own, look in looks(rows, by):
        own = own.sort_values(x)
        ax.plot(own[x], own[y], markersize=5, label=label, **look.line)
        lo, hi = interval(own, y)
        ax.fill_between(
            own[x], lo, hi, color=look.colour, alpha=0.07 if look.is_predicted else 0.2, linewidth=0
        )
        if len(own) == 1:  # A band of one point has no width.
            ax.vlines(own[x], lo, hi, color=look.colour, linewidth=0.8)
    if len(rows):
        if _spans(rows[x], 8):
            ax.set_xscale("log", base=2)
        ax.xaxis.set_major_formatter(FuncFormatter(lambda value, _: _short(value)))
        if rows[x].nunique() <= 9:
            ax.set_xticks(rows[x].unique())
        _scale_values(ax, "y", rows[y], log_from=4 if ax.get_xscale() == "log" else 15)
        if rows["series"].ne("").any():
            legend(ax, ax.lines, **BESIDE if len(ax.lines) > 4 else {})
    ax.grid(alpha=0.25)
    return _finish(ax, rows, axis_title(x), axis_title(y))


def bars(
    results: pd.DataFrame, x: str, y: str = "time_us", by: Columns = "variant", ax: Axes | None = None
) -> Axes:
    """A group of bars of `y` for each value of `x`, with intervals."""
    rows = points("plot.bars", results, y, x, by=by, apart=True)
    places = {value: place for place, value in enumerate(rows[x].unique())}
    # Where no two series share a value of `x`, there is nothing to set side by side.
    slots = 1 if rows[x].is_unique else max(1, rows["series"].nunique())
    ax, height, drawn = ax or new_axes(8, 1.6 + 0.2 * len(rows)), 0.8 / slots, []
    for number, (label, own, look) in enumerate(looks(rows, by)):
        errors = [abs(end - own[y]) for end in interval(own, y)]
        centres = [places[value] - 0.4 + height * (number % slots + 0.5) for value in own[x]]
        style: dict[str, Any] = look.bar | {"error_kw": {"linewidth": 0.8, "ecolor": "#555555"}}
        drawn.append(ax.barh(centres, own[y], 0.9 * height, xerr=errors, label=label, **style))
    ax.set_yticks(list(places.values()), [plain(text(value)) for value in places])
    ax.invert_yaxis()
    if len(rows):
        # A bar's length means nothing on a logarithmic axis.
        _scale_values(ax, "x", rows[y], log_from=math.inf)
        # The axis already names the series where they are its values.
        if not rows["series"].equals(rows[x].astype(rows["series"].dtype)):
            legend(ax, drawn, **BESIDE)
    ax.grid(axis="x", alpha=0.25)
    are_names = all(isinstance(value, str) for value in places)
    return _finish(ax, rows, axis_title(y), "" if are_names else axis_title(x))


def speedup_map(comparison: pd.DataFrame, variant: Any, x: str, y: str, ax: Axes | None = None) -> Axes:
    """Where `variant` beats its baseline, from `pk.compare`. Only a cell with a winner has a colour."""
    rows = points("plot.speedup_map", rows_of("plot.speedup_map", comparison, variant), "speedup", x, y)
    across, down = (
        sorted(rows[x].unique(), key=lambda value: value if is_real(value) else 0),
        list(rows[y].unique()),
    )
    ax = ax or new_axes(3.5 + 0.9 * len(across), 1.8 + 0.4 * len(down))
    if len(rows):
        reach = max(2, rows["speedup"].max(), 1 / rows["speedup"].min())
        shades = np.full((len(down), len(across)), np.nan)
        for row in rows.to_dict("records"):
            line, column = down.index(row[y]), across.index(row[x])
            shade = shades[line, column] = 1 if _MARKS[row["verdict"]] else row["speedup"]
            ink = "white" if abs(np.log(shade)) > 0.6 * np.log(reach) else "black"
            ax.text(
                column,
                line,
                f"{row['speedup']:.2f}×{_MARKS[row['verdict']]}",
                ha="center",
                va="center",
                color=ink,
            )
            if row.get("origin") == "predicted":
                corner = column - 0.45, line - 0.42
                ax.add_patch(Rectangle(corner, 0.9, 0.84, fill=False, linestyle="--", edgecolor=ink))
        image = ax.imshow(shades, cmap="RdBu", norm=LogNorm(1 / reach, reach), aspect="auto")
        bar = ax.figure.colorbar(image, ticks=[1 / reach, 1, reach], format="%.2g×")
        bar.minorticks_off()
        bar.set_label(plain(f"speed-up of {listed(rows['contender'])}\nover {listed(rows['baseline'])}"))
    ax.set_xticks(range(len(across)), [plain(_short(value)) for value in across])
    ax.set_yticks(range(len(down)), [plain(_short(value)) for value in down])
    return _finish(ax, rows, f"{axis_title(x)}      (= same, ? unclear)", axis_title(y))


def _finish(ax: Axes, rows: pd.DataFrame, xlabel: str, ylabel: str) -> Axes:
    if rows.empty:
        return finish(ax, "nothing was timed", xlabel, ylabel)
    return finish(
        ax, f"{', '.join(rows['op'].unique())}\n{textwrap.fill(origin_of(rows), 60)}", xlabel, ylabel
    )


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


def _short(value: Any) -> str:
    """Sizes as engineers say them: 32K for 32768."""
    for unit, size in (("M", 2**20), ("K", 2**10)):
        if is_real(value) and value and value % size == 0:
            return f"{text(value // size)}{unit}"
    return text(value)
