"""Figures of a tuning."""

import math
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import LogNorm
from matplotlib.patches import Rectangle

from perfkit.core.results import provenance
from perfkit.display import text
from perfkit.errors import ContractError, require_among
from perfkit.privacy import masked
from perfkit.show.labels import factor_text
from perfkit.show.style import colour_of, finish, name_columns, name_rows, new_axes, speedup_bar
from perfkit.tuner.space import ordered
from perfkit.tuner.tuning import Tuning


def tiling_map(tuning: Tuning, x: str | None = None, y: str | None = None, ax: Axes | None = None) -> Axes:
    """Draw the best speed-up that the search found at each value of two tiling fields.

    Args:
        tuning: What `pk.tune` returns.
        x: The field that goes across. Unset, the one that matters most.
        y: The field that goes up. Unset, the next one, if there is one.
        ax: The axes to draw on. Unset, a new figure is made.
    """
    _require_tuning("plot.tiling_map", tuning)
    other_fields = [name for name in tuning.importance().index if name not in (x, y)]
    x = x or other_fields.pop(0)
    y = y or (other_fields.pop(0) if other_fields else None)
    for argument, name in (("x", x), ("y", y or x)):
        require_among("plot.tiling_map", argument, name, tuning.fields)
    rows = tuning.tilings.dropna(subset=[x, y or x]).to_dict("records")
    across, down = (ordered(row.get(name, "") for row in rows) for name in (x, y))
    ax = ax or new_axes(max(6, 3 + 0.6 * len(across)), 1.8 + 0.36 * len(down))
    speedups = tuning.tilings["speedup"]
    largest_factor = max(1.25, speedups.max()) if speedups.notna().any() else 2.0
    shades = np.full((len(down), len(across)), np.nan)
    drawn = set()
    # The tables of a loaded tuning have masked labels.
    outlines = {masked(tuning.default.label): ":", masked(tuning.best.label): "-"}
    # The rows come fastest first, so the first in a cell is its best.
    for row in rows:
        line, column = cell = down.index(row.get(y, "")), across.index(row[x])
        if style := outlines.get(masked(row["variant"])):
            outline = Rectangle((column - 0.5, line - 0.5), 1, 1, fill=False, linewidth=2, linestyle=style)
            ax.add_patch(outline).set_clip_on(False)
        if cell not in drawn:
            drawn.add(cell)
            shades[cell] = speedup = row["speedup"]
            label = row["status"] if math.isnan(speedup) else factor_text(speedup)
            text_colour = "white" if abs(math.log(speedup)) > 0.6 * math.log(largest_factor) else "black"
            ax.text(column, line, label, ha="center", va="center", color=text_colour, fontsize=9)
    ax.set_facecolor("#dddddd")
    image = ax.imshow(
        shades, cmap="RdBu", norm=LogNorm(1 / largest_factor, largest_factor), aspect="auto", origin="lower"
    )
    speedup_bar(ax, image, largest_factor, label="speed-up over the default", extend="min")
    name_rows(ax, [text(value) for value in down])
    name_columns(ax, [text(value) for value in across])
    return finish(ax, _heading(tuning), f"{x}\n(solid: winner, dotted: default, empty: not tried)", y or "")


def field_importance(tuning: Tuning, ax: Axes | None = None) -> Axes:
    """Draw how much slower each tiling field's worst value is than its best.

    Args:
        tuning: What `pk.tune` returns.
        ax: The axes to draw on. Unset, a new figure is made.
    """
    _require_tuning("plot.field_importance", tuning)
    factors = tuning.importance().dropna()
    ax = ax or new_axes(6, 1.4 + 0.35 * len(factors))
    colour = colour_of(tuning.default.label)
    bars = ax.barh(range(len(factors)), factors - 1, 0.6, left=1, color=colour)
    name_rows(ax, list(factors.index))
    ax.bar_label(bars, [f"{factor_text(factor)}×" for factor in factors], padding=3, fontsize=9)
    ax.margins(x=0.15)
    ax.invert_yaxis()
    return finish(ax, _heading(tuning), "time at the worst value tried ÷ time at the best", "")


def _require_tuning(op: str, tuning: Any) -> None:
    if not isinstance(tuning, Tuning):
        raise ContractError(op, "tuning", type(tuning), "expected what pk.tune returns")


def _heading(tuning: Tuning) -> str:
    cases = tuning.trials["case"].unique()
    subject = f"{tuning.default.label} on {cases[0] if len(cases) == 1 else f'{len(cases)} cases'}"
    if tuning.outcome == "inconclusive":
        subject += " (inconclusive)"
    return f"{subject}\n{provenance(tuning.trials)}"
