"""The look that all figures share."""

from collections.abc import Iterable
from typing import Any

import matplotlib.pyplot as plt
import pandas as pd
from matplotlib.axes import Axes

# Okabe and Ito's palette, which stays distinct under colour blindness.
PALETTE = "#0072B2", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#D55E00"
MARKERS = "osD^vP"


def new_axes(width: float, height: float) -> Axes:
    return plt.subplots(figsize=(width, height), layout="constrained")[1]


def finish(ax: Axes, heading: str, xlabel: str, ylabel: str) -> Axes:
    ax.set(xlabel=plain(xlabel), ylabel=plain(ylabel))
    ax.set_title(plain(heading), loc="left", fontsize=9)
    ax.set_axisbelow(True)
    ax.spines[["top", "right"]].set_visible(False)
    return ax


def legend(ax: Axes, handles: Iterable[Any], **placing: Any) -> None:
    # Labels are passed outright, or matplotlib would hide those that start with an underscore.
    handles = list(handles)
    ax.legend(handles, [handle.get_label() for handle in handles], frameon=False, fontsize=9, **placing)


def interval(rows: pd.DataFrame, y: str) -> tuple[pd.Series, pd.Series]:
    """The time's interval, carried over to a column that is proportional to time or to its inverse."""
    if y == "speedup":
        return rows["speedup_lo"], rows["speedup_hi"]
    power = {"time_us": 1, "floor_ratio": 1, "tflops": -1, "gb_per_s": -1}.get(y)
    if power is None:
        return rows[y], rows[y]
    lo, hi = (rows[y] * (rows[end] / rows["time_us"]) ** power for end in ("time_lo_us", "time_hi_us"))
    return lo, hi


def plain(label: str) -> str:
    """Keep a user's dollar signs from being read as mathematics."""
    return label.replace("$", r"\$")
