"""The colours, markers and labels that all figures share."""

import zlib
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import matplotlib.pyplot as plt
import pandas as pd
from matplotlib.axes import Axes

from perfkit.errors import as_list
from perfkit.privacy import masked
from perfkit.show.series import SERIES, Columns, is_predicted

# Okabe and Ito's palette, which stays distinct under colour blindness.
PALETTE = "#0072B2", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#D55E00"
MARKERS = "osD^vP<X>*h"
BESIDE: dict[str, Any] = {"loc": "upper left", "bbox_to_anchor": (1, 1)}
_HATCHES = "", "....", "xxx", "|||", "oo", "++"
_FIXED_COLOURS = {
    **dict.fromkeys(("simd", "tiled"), PALETTE[0]),
    **dict.fromkeys(("simt", "dense"), PALETTE[-1]),
    # The two tilings that are most often compared with their defaults get the lighter blue and orange.
    "simd(reuse_trig=True)": PALETTE[4],
    "simt(merge_axes=True)": PALETTE[3],
    "vendor": "#000000",
    "reference": "#888888",
}
# The rest of the palette, and three of Paul Tol's muted colours, which also suit colour blindness.
_SPARE_COLOURS = *PALETTE[1:-1], "#332288", "#882255", "#DDCC77"


class Look(NamedTuple):
    """How a series is drawn. A prediction is hollow and dashed, and anything that ran is solid."""

    colour: str
    marker: str = "o"
    hatch: str = ""
    is_predicted: bool = False

    @property
    def line(self) -> dict[str, Any]:
        face = "white" if self.is_predicted else self.colour
        dashes = "--" if self.is_predicted else "-"
        return {"color": self.colour, "marker": self.marker, "markerfacecolor": face, "linestyle": dashes}

    @property
    def bar(self) -> dict[str, Any]:
        if self.is_predicted:
            return {
                "facecolor": "white",
                "edgecolor": self.colour,
                "linestyle": "--",
                "linewidth": 1.5,
                "hatch": self.hatch,
            }
        return {"facecolor": self.colour, "edgecolor": "white", "linewidth": 0, "hatch": self.hatch}


def colour_of(variant: str) -> str:
    """Return a variant's colour. It depends only on the label, so it is the same in every figure."""
    return _FIXED_COLOURS.get(variant) or _SPARE_COLOURS[zlib.crc32(variant.encode()) % len(_SPARE_COLOURS)]


def looks(rows: pd.DataFrame, by: Columns) -> Iterator[tuple[str, pd.DataFrame, Look]]:
    """Yield each series' label, rows and look. Series that share a colour differ in marker and hatch."""
    by = as_list(by)
    is_by_variant = "variant" in by
    # A table of pk.compare(by=...) is about its contenders, so those get the colours.
    if is_by_variant and "contender" in rows and rows.groupby(SERIES)["contender"].nunique().max() == 1:
        by = ["contender"]
        is_by_variant = False
    subjects: list[str] = []
    used: list[tuple[str, bool]] = []
    for number, (label, series) in enumerate(rows.groupby(SERIES, sort=False)):
        if (subject := str(series[by].iloc[0].tolist())) not in subjects:
            subjects.append(subject)
        next_colour = PALETTE[subjects.index(subject) % len(PALETTE)]
        colour = colour_of(str(series["variant"].iloc[0])) if is_by_variant else next_colour
        predicted = bool(is_predicted(series).all())
        hatch = _HATCHES[used.count((colour, predicted)) % len(_HATCHES)]
        used.append((colour, predicted))
        yield safe_text(label), series, Look(colour, MARKERS[number % len(MARKERS)], hatch, predicted)


def new_axes(width: float, height: float) -> Axes:
    return plt.subplots(figsize=(width, height), layout="constrained")[1]


def finish(ax: Axes, heading: str, xlabel: str, ylabel: str) -> Axes:
    ax.set(xlabel=safe_text(xlabel), ylabel=safe_text(ylabel))
    ax.set_title(safe_text(heading), loc="left", fontsize=9)
    ax.set_axisbelow(True)
    ax.spines[["top", "right"]].set_visible(False)
    return ax


def legend(ax: Axes, handles: Iterable[Any], **position: Any) -> None:
    # Unless labels are passed, matplotlib hides those that start with an underscore.
    handles = list(handles)
    ax.legend(handles, [handle.get_label() for handle in handles], frameon=False, fontsize=9, **position)


def interval(rows: pd.DataFrame, y: str) -> tuple[pd.Series, pd.Series]:
    """Return the interval of `y`. It follows from the time's, if `y` is proportional to time or 1 / time."""
    if y == "speedup":
        return rows["speedup_lo"], rows["speedup_hi"]
    power = {"time_us": 1, "floor_ratio": 1, "tflops": -1, "gb_per_s": -1}.get(y)
    if power is None:
        return rows[y], rows[y]
    lo, hi = (rows[y] * (rows[end] / rows["time_us"]) ** power for end in ("time_lo_us", "time_hi_us"))
    return lo, hi


def safe_text(label: str) -> str:
    """Return text for matplotlib, with private names masked and `$` escaped so that it starts no formula."""
    # A picture cannot be masked later, when its notebook is written as a page.
    return masked(label).replace("$", r"\$")
