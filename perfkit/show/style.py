"""The colours, markers and layout that all figures share."""

import zlib
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import matplotlib.pyplot as plt
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.image import AxesImage
from matplotlib.transforms import ScaledTranslation

from perfkit.display import short
from perfkit.errors import as_list
from perfkit.privacy import masked
from perfkit.show.labels import columns_of, cut, factor_text, lines_of, safe_text, use_chinese_font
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
# For a figure with many series: all of those, and then more of Paul Tol's.
_ALL_COLOURS = *PALETTE, *_SPARE_COLOURS[-3:], "#999933", "#44AA99", "#AA4499", "#117733", "#CC6677"

# The room that text of 9 or 10 points takes.
LINE_INCHES = 0.17
COLUMN_INCHES = 0.08
# A legend with wider labels, or with more, goes below the axes.
_LEGEND_COLUMNS = 36
_LEGEND_LABELS = 14
_COLOUR_BAR_COLUMNS = 16
_WIDEST_INCHES = 10
# Marks a figure that perfkit made, and may therefore resize.
_RESIZABLE = "perfkit"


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
    """Return a variant's own colour, which depends only on its label."""
    return _FIXED_COLOURS.get(variant) or _SPARE_COLOURS[zlib.crc32(variant.encode()) % len(_SPARE_COLOURS)]


def distinct_colours(variants: Iterable[str]) -> dict[str, str]:
    """Give each variant its own colour. Where two have the same one, the later name gets an unused one."""
    names = sorted(set(variants), key=lambda name: (name not in _FIXED_COLOURS, name))
    own = {name: colour_of(name) for name in names}
    unused = [colour for colour in reversed(_ALL_COLOURS) if colour not in own.values()]
    colours: dict[str, str] = {}
    for name, colour in own.items():
        colours[name] = unused.pop() if colour in colours.values() and unused else colour
    return colours


def looks(rows: pd.DataFrame, by: Columns) -> Iterator[tuple[str, pd.DataFrame, Look]]:
    """Yield each series' label, rows and look. Series that share a colour differ in marker and hatch."""
    by = as_list(by)
    is_by_variant = "variant" in by
    # A table of pk.compare(by=...) is about its contenders, so those get the colours.
    if is_by_variant and "contender" in rows and rows.groupby(SERIES)["contender"].nunique().max() == 1:
        by = ["contender"]
        is_by_variant = False
    colours = distinct_colours(map(str, rows["variant"])) if is_by_variant and len(rows) else {}
    subjects: list[str] = []
    used: list[tuple[str, bool]] = []
    for number, (label, series) in enumerate(rows.groupby(SERIES, sort=False)):
        if (subject := str(series[by].iloc[0].tolist())) not in subjects:
            subjects.append(subject)
        next_colour = _ALL_COLOURS[subjects.index(subject) % len(_ALL_COLOURS)]
        colour = colours[str(series["variant"].iloc[0])] if is_by_variant else next_colour
        predicted = bool(is_predicted(series).all())
        hatch = _HATCHES[used.count((colour, predicted)) % len(_HATCHES)]
        used.append((colour, predicted))
        yield safe_text(label), series, Look(colour, MARKERS[number % len(MARKERS)], hatch, predicted)


def new_axes(width: float, height: float) -> Axes:
    return new_panels(width, height, 1, 1)[0]


def new_panels(width: float, height: float, columns: int, rows: int) -> list[Axes]:
    size = width * columns, height * rows
    figure, axes = plt.subplots(rows, columns, figsize=size, layout="constrained", squeeze=False)
    figure.set_gid(_RESIZABLE)
    return list(axes.flat)


def speedup_bar(ax: Axes, image: AxesImage, largest_factor: float, **options: Any) -> None:
    ticks = [1 / largest_factor, 1, largest_factor]
    bar = ax.figure.colorbar(image, **options)
    bar.set_ticks(ticks, labels=[f"{factor_text(tick)}×" for tick in ticks])
    bar.minorticks_off()


def name_rows(ax: Axes, labels: Sequence[str], columns: int = 36) -> None:
    """Write a label at each whole number of the y axis, and make the figure tall enough for them."""
    labels = [safe_text(label, min(columns, max(_columns_across(ax) // 2, 20))) for label in cut(labels)]
    ax.set_yticks(range(len(labels)), labels, fontsize=9)
    needed_inches = 1.3 + len(labels) * (LINE_INCHES * lines_of(labels) + 0.04)
    _grow(ax, height=needed_inches - ax.figure.bbox.height / ax.figure.dpi)
    _grow(ax, width=COLUMN_INCHES * (columns_of(labels) - 24))


def name_columns(ax: Axes, labels: Sequence[str]) -> None:
    """Write a label at each whole number of the x axis. Labels that would touch are wrapped or turned."""
    columns = max((_columns_beside_labels(ax) - _COLOUR_BAR_COLUMNS) // max(1, len(labels)) - 1, 1)
    labels = cut(labels)
    wrapped = [safe_text(label, columns) for label in labels]
    longest_word = columns_of(word for label in labels for word in label.split())
    if lines_of(wrapped) == 1 or (lines_of(wrapped) <= 5 and min(longest_word, 12) <= columns):
        ax.set_xticks(range(len(labels)), wrapped, fontsize=9)
        _grow(ax, height=LINE_INCHES * (lines_of(wrapped) - 1))
    else:
        wrapped = [safe_text(label, 28) for label in labels]
        ax.set_xticks(range(len(labels)), wrapped, fontsize=9, rotation=90)
        _grow(ax, height=COLUMN_INCHES * columns_of(wrapped))


def finish(ax: Axes, heading: str, xlabel: str, ylabel: str) -> Axes:
    """Write the heading and the titles of the axes. Every figure ends with this."""
    columns = _columns_beside_labels(ax)
    heading = safe_text("\n".join(short(line) for line in masked(heading).split("\n")), columns)
    xlabel = safe_text(xlabel, columns)
    ax.set(xlabel=xlabel, ylabel=safe_text(ylabel, 36))
    ax.set_title(heading, loc="left", fontsize=9)
    _grow(ax, height=LINE_INCHES * (lines_of([heading]) + lines_of([xlabel]) - 3))
    ax.set_axisbelow(True)
    ax.spines[["top", "right"]].set_visible(False)
    use_chinese_font(ax.figure)
    return ax


def legend(ax: Axes, handles: Iterable[Any], **position: Any) -> None:
    """Draw a legend at `position`, or below the axes if it would take much of their room."""
    handles = list(handles)
    labels = cut(handle.get_label().replace(r"\$", "$") for handle in handles)
    columns = _columns_beside_labels(ax)
    if is_below := columns_of(labels) > _LEGEND_COLUMNS or len(labels) > _LEGEND_LABELS:
        under_axis_title = ax.transAxes + ScaledTranslation(0, -0.5, ax.figure.dpi_scale_trans)
        position = {"loc": "upper left", "bbox_to_anchor": (0, 0), "bbox_transform": under_axis_title}
        position["ncols"] = max(1, columns // (columns_of(labels) + 6))
    labels = [safe_text(label, max(columns - 6, _LEGEND_COLUMNS)) for label in labels]
    if is_below:
        lines = sum(lines_of([label]) + 0.2 for label in labels)
        _grow(ax, height=LINE_INCHES * lines / position["ncols"])
    # Unless labels are passed, matplotlib hides those that start with an underscore.
    ax.legend(handles, labels, frameon=False, fontsize=9, **position)


def interval(rows: pd.DataFrame, y: str) -> tuple[pd.Series, pd.Series]:
    """Return the interval of `y`. It follows from the time's, if `y` is proportional to time or 1 / time."""
    if y == "speedup":
        return rows["speedup_lo"], rows["speedup_hi"]
    power = {"time_us": 1, "floor_ratio": 1, "tflops": -1, "gb_per_s": -1}.get(y)
    if power is None:
        return rows[y], rows[y]
    lo, hi = (rows[y] * (rows[end] / rows["time_us"]) ** power for end in ("time_lo_us", "time_hi_us"))
    return lo, hi


def _columns_beside_labels(ax: Axes) -> int:
    """Return how many characters fit to the right of the y axis' labels."""
    label_columns = columns_of(label.get_text() for label in ax.get_yticklabels())
    return max(_columns_across(ax) - max(label_columns, 8), 42)


def _columns_across(ax: Axes) -> int:
    """Return how many characters fit in the width that the axes and their labels have."""
    grid = ax.get_gridspec()
    inches = ax.figure.bbox.width / ax.figure.dpi / (grid.ncols if grid else 1)
    return int(inches / COLUMN_INCHES)


def _grow(ax: Axes, width: float = 0, height: float = 0) -> None:
    if isinstance(ax.figure, Figure) and ax.figure.get_gid() == _RESIZABLE:
        old_width, old_height = ax.figure.get_size_inches()
        width = min(old_width + width, _WIDEST_INCHES)
        ax.figure.set_size_inches(max(old_width, width), old_height + max(0, height))
