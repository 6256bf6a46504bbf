"""The look that all figures share."""

import zlib
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import matplotlib.pyplot as plt
import pandas as pd
from matplotlib.axes import Axes

from perfkit.privacy import masked
from perfkit.show.series import Columns, is_predicted

# Okabe and Ito's palette, which stays distinct under colour blindness.
PALETTE = "#0072B2", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#D55E00"
MARKERS = "osD^vP<X>*h"
BESIDE: dict[str, Any] = {"loc": "upper left", "bbox_to_anchor": (1, 1)}
_HATCHES = "", "....", "xxx", "|||", "oo", "++"
_OWN_COLOURS = {
    **dict.fromkeys(("simd", "tiled"), PALETTE[0]),
    **dict.fromkeys(("simt", "dense"), PALETTE[-1]),
    # The two tilings that are most often set beside their defaults get the lighter blue and orange.
    "simd(reuse_trig=True)": PALETTE[4],
    "simt(merge_axes=True)": PALETTE[3],
    "vendor": "#000000",
    "reference": "#888888",
}
# The rest of the palette, and three of Paul Tol's muted colours, which are as safe.
_SPARE_COLOURS = *PALETTE[1:-1], "#332288", "#882255", "#DDCC77"


class Look(NamedTuple):
    """How a series is drawn. A prediction is hollow and dashed, and anything that ran is solid."""

    colour: str
    marker: str = "o"
    hatch: str = ""
    is_predicted: bool = False

    @property
    def line(self) -> dict[str, Any]:
        face, dashes = ("white", "--") if self.is_predicted else (self.colour, "-")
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
    """It depends on the label alone, so it is the same in every figure and every process."""
    return _OWN_COLOURS.get(variant) or _SPARE_COLOURS[zlib.crc32(variant.encode()) % len(_SPARE_COLOURS)]


def looks(rows: pd.DataFrame, by: Columns) -> Iterator[tuple[str, pd.DataFrame, Look]]:
    """Each series' label, rows and look. Markers and hatches tell apart those that share a colour."""
    by = [by] if isinstance(by, str) else list(by)
    is_by_variant = "variant" in by
    # A table of pk.compare(by=...) is about its contenders, so those get the colours.
    if is_by_variant and "contender" in rows and rows.groupby("series")["contender"].nunique().max() == 1:
        by, is_by_variant = ["contender"], False
    subjects, used = list[object](), list[object]()
    for number, (label, own) in enumerate(rows.groupby("series", sort=False)):
        if (subject := str(own[by].iloc[0].tolist())) not in subjects:
            subjects.append(subject)
        in_turn = PALETTE[subjects.index(subject) % len(PALETTE)]
        colour = colour_of(str(own["variant"].iloc[0])) if is_by_variant else in_turn
        predicted = bool(is_predicted(own).all())
        hatch = _HATCHES[used.count((colour, predicted)) % len(_HATCHES)]
        used.append((colour, predicted))
        yield plain(label), own, Look(colour, MARKERS[number % len(MARKERS)], hatch, predicted)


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
    """Keep a user's dollar signs from being read as mathematics, and mask private names."""
    # A picture cannot be masked later, when its notebook is written as a page.
    return masked(label).replace("$", r"\$")
