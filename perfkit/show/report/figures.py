"""Choosing figures that suit a table, whether it has one case or thousands."""

from collections.abc import Iterator
from functools import partial
from itertools import permutations

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.ticker import FuncFormatter, LogLocator, MaxNLocator, NullFormatter

from perfkit.errors import is_real
from perfkit.show import plot
from perfkit.show.report.parts import Figure
from perfkit.show.series import origin_of, text
from perfkit.show.style import PALETTE, finish, interval, new_axes, plain

MOST_VARIANTS, MOST_BARS, MOST_INTERVALS, MOST_MAPS = 6, 32, 48, 3
MAP_COLUMNS, MAP_ROWS, MOST_LABEL_CHARACTERS = 10, 16, 56

_RANK = "cases, in order of their best time"


def leaders(timed: pd.DataFrame) -> list[str]:
    """Variants by how near they come to each case's best time."""
    behind = np.log(timed["time_us"] / timed.groupby("case")["time_us"].transform("min"))
    return list(behind.groupby(timed["variant"]).mean().sort_values(kind="stable").index)


def challengers(timed: pd.DataFrame) -> list[tuple[str, pd.DataFrame]]:
    """Each variant's rows against one baseline, the leaders first."""
    rows = timed[(timed["variant"] != timed["baseline"]) & timed["speedup"].notna()]
    order = {label: place for place, label in enumerate(leaders(timed))}
    groups = [(label, own) for (label, _), own in rows.groupby(["variant", "baseline"])]
    return sorted(groups, key=lambda group: order[group[0]])


def figures(timed: pd.DataFrame, fields: list[str]) -> Iterator[Figure]:
    """Times, then speed-ups. `at` names each row's case, and `fields` are those in which cases differ."""
    rows = shortened(shortened(timed, "at"), "variant", "baseline")
    places, best = rows.drop_duplicates("at"), leaders(rows)
    most = MOST_BARS if len(places) == 1 else MOST_VARIANTS
    shown = rows[rows["variant"].isin(best[:most])]
    caption = "Time and its interval" + f", for the {most} fastest variants" * (len(best) > most) + "."
    numeric = [name for name in fields if places[name].map(is_real).all() and places[name].notna().all()]
    curve = next((name for name in numeric if places[name].is_unique and len(places) > 2), None)
    if len(places) == 1:
        yield Figure(caption, partial(plot.bars, shown.sort_values("time_us"), "variant"))
    elif curve:
        yield Figure(caption, partial(plot.scaling, shown, curve))
    else:
        draw = partial(plot.bars, shown, "at") if len(shown) <= MOST_BARS else partial(_ranked, shown)
        yield Figure(caption, draw)
    if not (pairings := challengers(shown)):
        return
    words = places[fields].map(str)
    grids = (
        (x, y)
        for x, y in permutations(dict.fromkeys([*numeric, *fields]), 2)
        if 1 < words[x].nunique() <= MAP_COLUMNS and words[y].nunique() <= MAP_ROWS
        if not words.duplicated([x, y]).any() and 2 * len(places) > words[x].nunique() * words[y].nunique()
    )
    judged = pd.concat(own for _, own in pairings).sort_index()
    caption = f"Speed-up over {', '.join(judged['baseline'].unique()[:MOST_VARIANTS])}, with its interval."
    if grid := next(grids, None):
        for label, own in pairings[:MOST_MAPS]:
            caption = (
                f"Speed-up of {label} over {own['baseline'].iloc[0]}. Only a clear win or loss has a colour."
            )
            yield Figure(caption, partial(plot.speedup_map, own, label, *grid))
    elif curve:
        yield Figure(caption, partial(plot.scaling, shown, curve, "speedup"))
    elif len(judged) <= MOST_INTERVALS:
        labels = judged["at"] + ": " + judged["variant"] if len(pairings) > 1 else judged["at"]
        subject = "" if len(pairings) > 1 else f" of {pairings[0][0]}"
        axis = f"speed-up{subject} over {', '.join(judged['baseline'].unique()[:2])}"
        labels = labels if len(places) > 1 else judged["variant"]
        yield Figure(caption, partial(speedups, judged, labels, origin_of(judged), axis))
    else:
        yield Figure(caption, partial(_ranked, shown, "speedup"))


def speedups(rows: pd.DataFrame, labels: pd.Series, heading: str, axis: str) -> Axes:
    """A line for each row's interval. Only a clear win or loss has a colour, and a prediction is hollow."""
    lines = 1 + max(label.count("\n") for label in labels)
    ax, places = new_axes(8, 1.3 + 0.18 * lines * len(rows)), np.arange(len(rows))
    colours = [{"faster": PALETTE[0], "slower": PALETTE[-1]}.get(one, "#888888") for one in rows["verdict"]]
    is_predicted = "origin" in rows and (rows["origin"] == "predicted").any()
    ax.hlines(places, *interval(rows, "speedup"), colors=colours, linestyles=":" if is_predicted else "-")
    ax.scatter(
        rows["speedup"], places, 24, "white" if is_predicted else colours, edgecolors=colours, zorder=3
    )
    ax.axvline(1, color="black", linewidth=0.8)
    ax.set(xscale="log", ylim=(len(rows) - 0.4, -0.6))
    ax.xaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
    if ax.get_xlim()[1] < 5 * ax.get_xlim()[0]:
        ax.xaxis.set_major_locator(MaxNLocator(6))
    ax.xaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{text(value)}×"))
    ax.xaxis.set_minor_formatter(NullFormatter())
    ax.set_yticks(places, [plain(label) for label in labels], fontsize=8)
    ax.grid(alpha=0.25)
    return finish(ax, heading, f"{axis}      (grey: same or unclear)", "")


def shortened(rows: pd.DataFrame, *columns: str) -> pd.DataFrame:
    """A long label would squeeze the axes to nothing. A number keeps the cut ones distinct."""
    half, labels = MOST_LABEL_CHARACTERS // 2, pd.concat(rows[name] for name in columns).dropna().unique()
    long = [label for label in labels if len(label) > MOST_LABEL_CHARACTERS]
    cut = {label: f"{label[:half]}…{label[-half:]} [{number}]" for number, label in enumerate(long, 1)}
    return rows.assign(**{name: rows[name].map(lambda label: cut.get(label, label)) for name in columns})


def _ranked(rows: pd.DataFrame, y: str = "time_us") -> Axes:
    """Too many cases to name. Neighbours are unrelated, so no line joins them."""
    rank = rows.groupby("at")["time_us"].min().rank(method="first")
    ax = plot.scaling(rows.assign(**{_RANK: rows["at"].map(rank)}), _RANK, y)
    ax.set_xscale("linear")
    ax.set_xlim(0, len(rank) + 1)
    for line in ax.lines:
        line.set_linestyle("none")
    return ax
