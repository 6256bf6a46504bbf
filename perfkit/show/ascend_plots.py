"""Figures of an Ascend chip: its roofline, a prediction's pipes, and predicted against published times."""

import itertools
import textwrap
from typing import TYPE_CHECKING, Any, cast

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.ticker import FuncFormatter, NullFormatter

from perfkit import chips
from perfkit.chips import Chip
from perfkit.core.results import require_columns
from perfkit.display import text
from perfkit.errors import ContractError, as_list, require_among
from perfkit.profiles.profile import Profile
from perfkit.show.labels import safe_text
from perfkit.show.profile_plots import roofline_points
from perfkit.show.series import SERIES, Columns, missing_flops, origin_of, points, require_prediction
from perfkit.show.style import (
    BESIDE,
    MARKERS,
    PALETTE,
    Look,
    finish,
    interval,
    legend,
    looks,
    new_axes,
)

if TYPE_CHECKING:
    from perfkit.ascend.model.predict import Prediction

# The cube's peak as a multiple of its 16-bit peak, and the style of its line.
_ROOFS = {8: (2.0, ":"), 16: (1.0, "-"), 32: (0.25, "--")}


def roofline(
    results: pd.DataFrame | Profile, soc: str | Chip | None = None, by: Columns = "op", ax: Axes | None = None
) -> Axes:
    """Draw each row's throughput against its FLOPs per byte, under a chip's roofs.

    Args:
        results: A results table, a profile or a capture. Rows with no FLOP count are left out, and the
            heading says so. A profile has a point for each operator and shape.
        soc: The chip whose roofs to draw. Unset, the chip of the rows.
        by: The column or columns that name a series.
        ax: The axes to draw on. Unset, a new figure is made.
    """
    if not isinstance(results, pd.DataFrame) and hasattr(results, "headroom"):
        return _profile_roofline(results, soc, by, ax)
    results = cast("pd.DataFrame", results)
    require_columns("plot.roofline", results, ("flops", "bytes", "chip"))
    rows = points("plot.roofline", results, "tflops", by=by, distinct=False, split_sources=True)
    rows = rows[(rows["flops"] > 0) & (rows["bytes"] > 0)]
    chip_names = list(results["chip"].unique())
    if soc is None and (
        len(chip_names) != 1 or chip_names[0] not in [chip.name for chip in chips.known_chips()]
    ):
        reason = f"expected the chip whose roofs to draw, since {chip_names} is not exactly one listed chip"
        raise ContractError("plot.roofline", "soc", soc, reason)
    chip = chips.chip(chip_names[0] if soc is None else soc, "plot.roofline")
    ax = ax or new_axes(9, 4.4)
    intensities = rows["flops"] / rows["bytes"]
    has_8_bits = "quant" in rows and rows["quant"].map(lambda quant: isinstance(quant, str)).any()
    drawn = _draw_roofs(ax, chip, intensities, [16, 8] if has_8_bits else [16])
    for label, series, look in looks(rows, by):
        errors = [abs(end - series["tflops"]) for end in reversed(interval(series, "tflops"))]
        style: dict[str, Any] = look.line | {"linestyle": "none", "elinewidth": 0.6}
        drawn.append(ax.errorbar(intensities[series.index], series["tflops"], errors, label=label, **style))
    _log_axes(ax)
    legend(ax, drawn, **BESIDE)
    notes = list(filter(None, [origin_of(rows), missing_flops(results, "flops")])) or ["nothing was timed"]
    heading = "\n".join([f"Roofs of {chip.label}", *notes])
    return finish(ax, heading, "FLOPs per byte", "TFLOPS")


def _profile_roofline(profile: Profile, soc: str | Chip | None, by: Columns, ax: Axes | None) -> Axes:
    rows, chip, notes = roofline_points(profile, soc)
    names = as_list(by)
    for name in names:
        require_among("plot.roofline", "by", name, ["op", "capture", "device", "input_shapes", "bound"])
    ax = ax or new_axes(9, 4.4)
    intensities = rows["flops"] / rows["bytes"]
    dtypes = rows["input_dtypes"].dropna()
    widths = [bits for bits, dtype in ((8, r"\w*8"), (32, "float32")) if dtypes.str.match(dtype).any()]
    drawn = _draw_roofs(ax, chip, intensities, [16, *widths])
    labels = pd.Series([", ".join(map(str, values)) for values in rows[names].to_numpy()], rows.index, object)
    costliest = rows["known_us"].groupby(labels).sum().nlargest(len(PALETTE)).index
    labels = labels.where(labels.isin(costliest), "other")
    for label, colour, marker in zip([*costliest, "other"], [*PALETTE, "#BBBBBB"], itertools.cycle(MARKERS)):
        if (series := rows[labels == label]).empty:
            continue
        areas = 15 + 200 * series["known_us"] / rows["known_us"].max()
        tflops = series["flops"] / series["known_us"] / 1e6
        style: dict[str, Any] = {"marker": marker, "alpha": 0.75, "label": safe_text(label)}
        drawn.append(ax.scatter(intensities[series.index], tflops, areas, colour, **style))
    _log_axes(ax)
    legend(ax, drawn, **BESIDE)
    heading = "\n".join([f"Roofs of {chip.label}", *notes])
    return finish(ax, heading, "FLOPs per byte (a larger mark takes more time)", "TFLOPS")


def _draw_roofs(ax: Axes, chip: Chip, intensities: pd.Series, widths_bits: list[int]) -> list[object]:
    ridge = chip.cube_tflops / chip.hbm_gb_per_s * 1e3
    left = min([ridge / 10, *intensities]) / 2
    right = max([4 * ridge, *intensities]) * 2
    drawn: list[object] = []
    for bits in widths_bits:
        times, line = _ROOFS[bits]
        label = f"{text(times * chip.cube_tflops)} TFLOPS at {bits} bits"
        if bits == 16:
            label = f"{text(chip.hbm_gb_per_s)} GB/s, {label}"
        corners = np.array([left, times * ridge, right])
        heights = np.minimum(corners / ridge, times) * chip.cube_tflops
        drawn += ax.plot(corners, heights, line, color="black", linewidth=1, label=label)
    return drawn


def predicted_pipes(prediction: "Prediction", ax: Axes | None = None) -> Axes:
    """Draw the parts of the fixed cost and of each pipe, beside the predicted time and its interval.

    Args:
        prediction: What `pk.predict` returns.
        ax: The axes to draw on. Unset, a new figure is made.
    """
    require_prediction("plot.predicted_pipes", prediction)
    ax = ax or new_axes(8, 4.6 if prediction.stages else 3.8)
    lines = {"fixed": prediction.fixed_us, **prediction.pipes}
    labels = []
    for position, pipe in enumerate(lines):
        parts = {name: us for (part_pipe, name), us in prediction.parts.items() if part_pipe == pipe and us}
        widths = np.array(list(parts.values()))
        colour = {"fixed": "#888888", prediction.bound: PALETTE[-1]}.get(pipe, PALETTE[0])
        # Dashes would hide the borders between the parts.
        style: dict[str, Any] = Look(colour, is_predicted=True).bar | {"linestyle": "-"}
        ax.barh([position] * len(parts), widths, 0.6, widths.cumsum() - widths, **style)
        labels.append(f"{pipe.upper()}\n{textwrap.fill(' + '.join(parts), 32)}".strip())
    errors = [[prediction.time_us - prediction.lo_us], [prediction.hi_us - prediction.time_us]]
    ax.errorbar(
        [prediction.time_us], [len(lines)], xerr=errors, fmt="o", color="black", mfc="white", capsize=3
    )
    ax.set_yticks(range(len(lines) + 1), [*labels, f"TIME\n{prediction.timer} timer"], fontsize=9)
    ax.set(ylim=(len(lines) + 0.5, -0.5), xlim=(0, None))
    ax.grid(axis="x", alpha=0.25)
    plan = prediction.plan
    warning = "" if prediction.calibrated else ", uncalibrated"
    return finish(
        ax,
        f"{plan.kernel}, {plan.variant.label}\npredicted for {plan.chip.label}{warning}",
        "busiest core's time (µs); the longest pipe is orange",
        "",
    )


def parity(judged: pd.DataFrame, by: Columns = ("op", "product"), ax: Axes | None = None) -> Axes:
    """Draw predictions against published times. Hollow points are modified kernels.

    Args:
        judged: The table of `pk.published.left_out`.
        by: The column or columns that name a series.
        ax: The axes to draw on. Unset, a new figure is made.
    """
    require_columns("plot.parity", judged, ("predicted_us", "predicted_lo_us", "predicted_hi_us", "code"))
    rows = points("plot.parity", judged, "time_us", by=by, distinct=False)
    ax = ax or new_axes(7.5, 5)
    drawn = []
    styles = zip(itertools.cycle((*PALETTE, "#000000")), itertools.cycle(MARKERS))
    for (label, series), (colour, marker) in zip(rows.groupby(SERIES), styles, strict=False):
        ax.vlines(
            series["time_us"],
            series["predicted_lo_us"],
            series["predicted_hi_us"],
            color=colour,
            linewidth=0.6,
        )
        faces = ["white" if code == "modified" else colour for code in series["code"]]
        style: dict[str, Any] = {
            "marker": marker,
            "edgecolors": colour,
            "zorder": 3,
            "label": safe_text(label),
        }
        drawn.append(ax.scatter(series["time_us"], series["predicted_us"], 28, faces, **style))
    ends = [rows["time_us"].min() / 1.5, rows["time_us"].max() * 1.5]
    ax.plot(ends, ends, color="black", linewidth=0.8)
    _log_axes(ax)
    legend(ax, drawn, loc="upper left")
    heading = "Each timing predicted by a fit that did not see it\nhollow points are from modified kernels"
    return finish(ax, heading, "published time (µs)", "predicted time (µs)")


def _log_axes(ax: Axes) -> None:
    ax.set(xscale="log", yscale="log")
    for axis in (ax.xaxis, ax.yaxis):
        axis.set_major_formatter(FuncFormatter(lambda value, _: text(value)))
        axis.set_minor_formatter(NullFormatter())
    ax.grid(alpha=0.25)
