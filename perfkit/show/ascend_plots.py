"""Figures of an Ascend chip: its roofline, a prediction's pipes, and predicted against published times."""

import itertools
import textwrap
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.ticker import FuncFormatter, NullFormatter

from perfkit import chips
from perfkit.chips import Chip
from perfkit.core.results import require_columns
from perfkit.errors import ContractError
from perfkit.show.series import Columns, origin_of, points, require_prediction, text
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
    plain,
)

if TYPE_CHECKING:
    from perfkit.ascend.model.predict import Prediction


def roofline(
    results: pd.DataFrame, soc: str | Chip | None = None, by: Columns = "op", ax: Axes | None = None
) -> Axes:
    """Each row's throughput against its FLOPs per byte, under a chip's roofs. `soc=None` takes the rows'."""
    require_columns("plot.roofline", results, ("flops", "bytes", "chip"))
    rows = points("plot.roofline", results, "tflops", by=by, distinct=False, apart=True)
    rows = rows[rows["flops"] > 0]
    named = list(results["chip"].unique())
    if soc is None and (len(named) != 1 or named[0] not in [own.name for own in chips.known_chips()]):
        reason = (
            f"expected the chip whose roofs to draw, since the rows' {named} is not exactly one listed chip"
        )
        raise ContractError("plot.roofline", "soc", soc, reason)
    chip = chips.chip(named[0] if soc is None else soc, "plot.roofline")
    ax, ridge = ax or new_axes(9, 4.4), chip.cube_tflops / chip.hbm_gb_per_s * 1e3
    intensities = rows["flops"] / rows["bytes"]
    left, right = min([ridge / 10, *intensities]) / 2, max([4 * ridge, *intensities]) * 2
    roofs = [(1, "-", f"{text(chip.hbm_gb_per_s)} GB/s, {text(chip.cube_tflops)} TFLOPS at 16 bits")]
    if "quant" in rows and rows["quant"].notna().any():
        roofs.append((2, ":", f"{text(2 * chip.cube_tflops)} TFLOPS at 8 bits"))
    drawn: list[object] = []
    for times, line, label in roofs:
        corners = np.array([left, times * ridge, right])
        heights = np.minimum(corners / ridge, times) * chip.cube_tflops
        drawn += ax.plot(corners, heights, line, color="black", linewidth=1, label=label)
    for label, own, look in looks(rows, by):
        errors = [abs(end - own["tflops"]) for end in reversed(interval(own, "tflops"))]
        style: dict[str, Any] = look.line | {"linestyle": "none", "elinewidth": 0.6}
        drawn.append(ax.errorbar(intensities[own.index], own["tflops"], errors, label=label, **style))
    _log_axes(ax)
    legend(ax, drawn, **BESIDE)
    heading = f"Roofs of {chip.label}\n{textwrap.fill(origin_of(rows), 80) or 'nothing was timed'}"
    return finish(ax, heading, "FLOPs per byte", "TFLOPS")


def predicted_pipes(prediction: "Prediction", ax: Axes | None = None) -> Axes:
    """What fills the fixed cost and each pipe, beside the predicted time and its interval."""
    require_prediction("plot.predicted_pipes", prediction)
    ax, lines = ax or new_axes(8, 3.6), {"fixed": prediction.fixed_us, **prediction.pipes}
    labels = []
    for place, pipe in enumerate(lines):
        parts = {name: us for (own, name), us in prediction.parts.items() if own == pipe and us}
        widths = np.array(list(parts.values()))
        colour = PALETTE[-1] if pipe == prediction.bound else "#888888" if pipe == "fixed" else PALETTE[0]
        style: dict[str, Any] = Look(colour, is_predicted=True).bar | {
            "linestyle": "-"
        }  # Dashes would blur the parts.
        ax.barh([place] * len(parts), widths, 0.6, widths.cumsum() - widths, **style)
        labels.append(f"{pipe.upper()}\n{textwrap.fill(' + '.join(parts), 32)}".strip())
    errors = [[prediction.time_us - prediction.lo_us], [prediction.hi_us - prediction.time_us]]
    ax.errorbar(
        [prediction.time_us], [len(lines)], xerr=errors, fmt="o", color="black", mfc="white", capsize=3
    )
    ax.set_yticks(range(len(lines) + 1), [*labels, f"TIME\n{prediction.timer} timer"], fontsize=8)
    ax.set(ylim=(len(lines) + 0.5, -0.5), xlim=(0, None))
    ax.grid(axis="x", alpha=0.25)
    plan, doubt = prediction.plan, "" if prediction.calibrated else ", uncalibrated"
    subject = textwrap.shorten(f"{plan.kernel}, {plan.variant.label}", 90)
    return finish(
        ax,
        f"{subject}\npredicted for {plan.chip.label}{doubt}",
        "busiest core's time (µs); the longest pipe is orange",
        "",
    )


def parity(judged: pd.DataFrame, by: Columns = ("op", "product"), ax: Axes | None = None) -> Axes:
    """Left-out predictions against the times that were published. Hollow points are modified kernels."""
    require_columns("plot.parity", judged, ("predicted_us", "predicted_lo_us", "predicted_hi_us", "code"))
    rows = points("plot.parity", judged, "time_us", by=by, distinct=False)
    ax, drawn = ax or new_axes(7.5, 5), []
    styles = zip(itertools.cycle((*PALETTE, "#000000")), itertools.cycle(MARKERS))
    for (label, own), (colour, marker) in zip(rows.groupby("series"), styles, strict=False):
        ax.vlines(own["time_us"], own["predicted_lo_us"], own["predicted_hi_us"], color=colour, linewidth=0.6)
        faces = ["white" if code == "modified" else colour for code in own["code"]]
        style: dict[str, Any] = {"marker": marker, "edgecolors": colour, "zorder": 3, "label": plain(label)}
        drawn.append(ax.scatter(own["time_us"], own["predicted_us"], 28, faces, **style))
    ends = [rows["time_us"].min() / 1.5, rows["time_us"].max() * 1.5]
    ax.plot(ends, ends, color="black", linewidth=0.8)
    _log_axes(ax)
    legend(ax, drawn, loc="upper left")
    heading = "Each timing predicted by a fit that left it out\nhollow points are from modified kernels"
    return finish(ax, heading, "published time (µs)", "predicted time (µs)")


def _log_axes(ax: Axes) -> None:
    ax.set(xscale="log", yscale="log")
    for axis in (ax.xaxis, ax.yaxis):
        axis.set_major_formatter(FuncFormatter(lambda value, _: text(value)))
        axis.set_minor_formatter(NullFormatter())
    ax.grid(alpha=0.25)
