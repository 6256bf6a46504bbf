"""Choose the figures for a table, whether it has one case or thousands."""

from collections.abc import Iterator
from functools import partial
from itertools import permutations

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.ticker import FuncFormatter, LogLocator, MaxNLocator, NullFormatter

from perfkit.display import text
from perfkit.errors import is_real
from perfkit.show import plot
from perfkit.show.labels import cut
from perfkit.show.report.parts import Figure
from perfkit.show.series import is_predicted, origin_of
from perfkit.show.style import PALETTE, finish, interval, name_rows, new_axes

MOST_VARIANTS = 6
MOST_BARS = 32
MOST_INTERVALS = 48
MOST_MAPS = 3
MAP_COLUMNS = 10
MAP_ROWS = 16

_RANK = "cases, in order of their best time"


def fastest_first(timed: pd.DataFrame) -> list[str]:
    """Return the variants, fastest first, by their mean distance from each case's best time."""
    distances = np.log(timed["time_us"] / timed.groupby("case")["time_us"].transform("min"))
    return list(distances.groupby(timed["variant"]).mean().sort_values(kind="stable").index)


def rows_by_variant(timed: pd.DataFrame) -> list[tuple[str, pd.DataFrame]]:
    """Return each variant's rows against one baseline, the fastest variant first."""
    rows = timed[(timed["variant"] != timed["baseline"]) & timed["speedup"].notna()]
    order = {label: rank for rank, label in enumerate(fastest_first(timed))}
    groups = [(label, group) for (label, _), group in rows.groupby(["variant", "baseline"])]
    return sorted(groups, key=lambda group: order[group[0]])


def figures(timed: pd.DataFrame, fields: list[str]) -> Iterator[Figure]:
    """Yield figures of times, then of speed-ups. `at` names each row's case, and cases differ in `fields`."""
    rows = shortened(shortened(timed, "at"), "variant", "baseline")
    cases = rows.drop_duplicates("at")
    best = fastest_first(rows)
    most = MOST_BARS if len(cases) == 1 else MOST_VARIANTS
    shown = rows[rows["variant"].isin(best[:most])]
    caption = "Time and its interval" + (f", for the {most} fastest variants." if len(best) > most else ".")
    numeric = [name for name in fields if cases[name].map(is_real).all() and cases[name].notna().all()]
    curve = next((name for name in numeric if cases[name].is_unique and len(cases) > 2), None)
    # Cases with names are different workloads, so a line should not join them or hide their names.
    if "name" in fields and len(shown) <= MOST_BARS:
        curve = None
    if len(cases) == 1:
        yield Figure(caption, partial(plot.bars, shown.sort_values("time_us"), "variant"))
    elif curve:
        yield Figure(caption, partial(plot.scaling, shown, curve))
    else:
        draw = partial(plot.bars, shown, "at") if len(shown) <= MOST_BARS else partial(_ranked, shown)
        yield Figure(caption, draw)
    if not (pairings := rows_by_variant(shown)):
        return
    words = cases[fields].map(str)
    grids = (
        (x, y)
        for x, y in permutations(dict.fromkeys([*numeric, *fields]), 2)
        if 1 < words[x].nunique() <= MAP_COLUMNS and words[y].nunique() <= MAP_ROWS
        if not words.duplicated([x, y]).any() and 2 * len(cases) > words[x].nunique() * words[y].nunique()
    )
    judged = pd.concat(group for _, group in pairings).sort_index()
    caption = f"Speed-up over {', '.join(judged['baseline'].unique()[:MOST_VARIANTS])}, with its interval."
    if grid := next(grids, None):
        for label, group in pairings[:MOST_MAPS]:
            baseline = group["baseline"].iloc[0]
            caption = f"Speed-up of {label} over {baseline}. Only a clear win or loss has a colour."
            yield Figure(caption, partial(plot.speedup_map, group, label, *grid))
    elif curve:
        yield Figure(caption, partial(plot.scaling, shown, curve, "speedup"))
    elif len(judged) <= MOST_INTERVALS:
        labels = judged["at"] + ": " + judged["variant"] if len(pairings) > 1 else judged["at"]
        subject = "" if len(pairings) > 1 else f" of {pairings[0][0]}"
        axis = f"speed-up{subject} over {', '.join(judged['baseline'].unique()[:2])}"
        labels = labels if len(cases) > 1 else judged["variant"]
        yield Figure(caption, partial(speedups, judged, labels, origin_of(judged), axis))
    else:
        yield Figure(caption, partial(_ranked, shown, "speedup"))


def speedups(rows: pd.DataFrame, labels: pd.Series, heading: str, axis: str) -> Axes:
    """Draw each row's interval as a line. Only a clear verdict has a colour. A prediction is hollow."""
    ax = new_axes(7.5, 1.6)
    positions = np.arange(len(rows))
    colours = [
        {"faster": PALETTE[0], "slower": PALETTE[-1]}.get(verdict, "#888888") for verdict in rows["verdict"]
    ]
    is_hollow = is_predicted(rows).any()
    ax.hlines(positions, *interval(rows, "speedup"), colors=colours, linestyles=":" if is_hollow else "-")
    ax.scatter(
        rows["speedup"], positions, 24, "white" if is_hollow else colours, edgecolors=colours, zorder=3
    )
    ax.axvline(1, color="black", linewidth=0.8)
    ax.set(xscale="log", ylim=(len(rows) - 0.4, -0.6))
    span = ax.get_xlim()[1] / ax.get_xlim()[0]
    ax.xaxis.set_major_locator(LogLocator(subs=(1, 2, 5) if span < 200 else (1,)))
    if span < 5:
        ax.xaxis.set_major_locator(MaxNLocator(7, steps=[1, 2, 5, 10]))
    ax.xaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{text(value)}×"))
    ax.xaxis.set_minor_formatter(NullFormatter())
    name_rows(ax, list(labels), columns=48)
    ax.grid(alpha=0.25)
    return finish(ax, heading, f"{axis}      (grey: same or unclear)", "")


def shortened(rows: pd.DataFrame, *columns: str) -> pd.DataFrame:
    """Cut long labels, which would leave no room for the axes. They keep the parts that differ."""
    labels = pd.concat(rows[name] for name in columns).dropna().unique()
    short = dict(zip(labels, cut(labels), strict=True))
    return rows.assign(**{name: rows[name].map(lambda label: short.get(label, label)) for name in columns})


def _ranked(rows: pd.DataFrame, y: str = "time_us") -> Axes:
    """Draw cases that are too many to name, in order of time. They are unrelated, so no line joins them."""
    rank = rows.groupby("at")["time_us"].min().rank(method="first")
    ax = plot.scaling(rows.assign(**{_RANK: rows["at"].map(rank)}), _RANK, y)
    ax.set_xscale("linear")
    ax.set_xlim(0.5, len(rank) + 0.5)
    ax.xaxis.set_major_locator(MaxNLocator(integer=True, steps=[1, 2, 5, 10]))
    for line in ax.lines:
        line.set_linestyle("none")
    return ax
