"""The sentences of a recommendation: which of two variants to use for which cases, and how sure that is."""

from collections.abc import Sequence
from itertools import groupby
from typing import Any

import numpy as np
import pandas as pd

from perfkit.ascend.model.pairs import compare_predictions
from perfkit.ascend.model.plan import plan
from perfkit.ascend.model.predict import Prediction
from perfkit.core.variant import BUILDS, Variant
from perfkit.display import text
from perfkit.show.report.parts import count
from perfkit.stats.draws import ASSUMED_RANGES, COVERAGE

# A comparison with no verdict leans to one side if the likeliest speed-up is beyond this factor.
LEANING = 1.3
MOST_NAMES = 6


def contests(comparison: pd.DataFrame) -> pd.DataFrame:
    """Return the rows that were compared with a baseline, with the two columns that place them on a map.

    `pattern` is the case's name. `size` is its elements, or else its bytes, to the nearest power of two.
    """
    rows = comparison[comparison["speedup"].notna() & (comparison["variant"] != comparison["baseline"])]
    known = rows.reindex(columns=["name", "elements", "bytes"])
    unit = "elements" if known["elements"].notna().all() else "bytes"
    sizes = 2 ** np.log2(known[unit].astype(float).clip(lower=1)).round()
    return rows.assign(pattern=known["name"].fillna(""), size=sizes.fillna(0), unit=unit)


def name_of(label: str) -> str:
    """Return a variant's label, or plain words if it is the default label of one of upstream's builds."""
    names = {Variant("vendor", build=build).label: f"the {build} build" for build in BUILDS}
    return names.get(label, label)


def choice(rows: pd.DataFrame) -> str:
    """Say in brief what the verdicts recommend."""
    winners = [name for name, won in _wins(rows).items() if len(won)]
    if len(winners) == 2:
        return f"choose between {winners[0]} and {winners[1]} by shape{_largest_cases(rows)}"
    unclear = (rows["verdict"] == "unclear").sum()
    if winners:
        rest = f", though {unclear} of {len(rows)} cases have no verdict" if unclear else ""
        return f"use {winners[0]}{rest}"
    if unclear:
        return "there is none yet, since no case has a winner"
    return "use either, since the two are the same in every case"


def conditions(predictions: Sequence[Prediction]) -> list[str]:
    """Say what a build must pass before it is used, and what the plans note about each build."""
    first = predictions[0].plan
    shipped = plan(first.case, soc=first.chip).build
    lines = [
        "A build must first pass the result check on a board. "
        f"Until then, use the {shipped} build, which the chip ships."
    ]
    notes: dict[str | None, dict[str, None]] = {}
    for prediction in predictions:
        notes.setdefault(prediction.plan.build, {}).update(dict.fromkeys(prediction.plan.notes))
    return lines + [
        f"Notes on the {build} build: {' '.join(texts)}" for build, texts in notes.items() if texts
    ]


def how_sure(rows: pd.DataFrame, conclusion: str) -> str:
    """Say how many predicted comparisons have a verdict, and what a verdict rests on."""
    clear = (rows["verdict"] != "unclear").sum()
    return (
        f"How sure: {clear} of {len(rows)} cases have a verdict, which means that it holds throughout the "
        f"{COVERAGE:.0%} interval of the speed-up. {ASSUMED_RANGES} {conclusion}"
    )


def by_shape(rows: pd.DataFrame) -> list[str]:
    """Say where each variant wins, where a case only leans to it, and what keeping only one would cost."""
    challenger, baseline = _wins(rows)
    unclear = rows[rows["verdict"] == "unclear"]
    leans = {challenger: unclear["speedup"] > LEANING, baseline: unclear["speedup"] < 1 / LEANING}
    groups = {f"Use {name}": won for name, won in _wins(rows).items()}
    groups |= {f"No verdict, but leaning to {name}": unclear[chosen] for name, chosen in leans.items()}
    groups["No verdict, and close"] = unclear[~(leans[challenger] | leans[baseline])]
    groups["The same"] = rows[rows["verdict"] == "same"]
    lines = [
        f"{heading}, in {len(group)} of {len(rows)} cases ({_factors(group)}): {_where(group, rows)}."
        for heading, group in groups.items()
        if len(group)
    ]
    gains_us = rows["time_us"] * (rows["speedup"] - 1)
    if gains_us.min() < 0 < gains_us.max():
        lines.append(
            f"If only one is kept: {challenger} loses at most {text(-gains_us.min())} µs in a case, and "
            f"{baseline} at most {text(gains_us.max())} µs."
        )
    return lines


def with_change(rows: pd.DataFrame, changed: pd.DataFrame, change: str) -> str:
    """Say how many cases each side wins after a what-if change, and before it."""
    counts = [
        f"{name} would win {count(len(after), 'case')} (now {len(before)})"
        for (name, before), after in zip(_wins(rows).items(), _wins(changed).values(), strict=True)
    ]
    return f"With {change}, {' and '.join(counts)}."


def deciding_rows(rows: pd.DataFrame) -> pd.DataFrame:
    """Return each verdict's closest call among its largest cases, where the most time is at stake."""
    ordered = rows.assign(lead=np.log(rows["speedup"]).abs()).sort_values(
        ["size", "lead"], ascending=[False, True]
    )
    return ordered.drop_duplicates("verdict")


def overturned_by(prediction: Prediction, baseline: Prediction) -> str:
    """Say what is predicted for one case, and which value of which constant would reverse the order."""
    faster, slower = sorted([prediction, baseline], key=lambda side: side.time_us)
    # Only an unclear comparison names its constant. A margin as large as the lead makes it unclear.
    row = compare_predictions(faster, slower, min_effect=slower.time_us / faster.time_us - 1).iloc[0]
    times = ", and ".join(
        f"{text(side.time_us)} µs for {name_of(side.plan.variant.label)}" for side in (faster, slower)
    )
    reversal = "No one constant reverses that."
    if pd.notna(row["break_even"]):
        reversal = (
            f"They break even if {row['deciding_constant']} is {text(row['break_even'])}, and not "
            f"{text(row['constant_value'])}."
        )
    return f"{faster.plan.case!r}: predicted {times}. {reversal}"


def _wins(rows: pd.DataFrame) -> dict[str, pd.DataFrame]:
    """Return the rows that the challenger wins, and then those that the baseline wins."""
    sides = {"variant": "faster", "baseline": "slower"}
    return {name_of(rows[side].iloc[0]): rows[rows["verdict"] == won] for side, won in sides.items()}


def _largest_cases(rows: pd.DataFrame) -> str:
    """Say from which size all cases favour one side, if the largest do."""
    is_unclear = rows["verdict"] == "unclear"
    for (name, won), leads in zip(_wins(rows).items(), (rows["speedup"], 1 / rows["speedup"]), strict=True):
        others = rows[~(rows.index.isin(won.index) | (is_unclear & (leads > LEANING)))]
        if len(largest := rows[rows["size"] > others["size"].max()]):
            start = f"{_power_of_two(largest['size'].min())} {rows['unit'].iloc[0]}"
            return f". From {start}, every case is won by {name} or leans to it"
    return ""


def _factors(rows: pd.DataFrame) -> str:
    leads = np.maximum(rows["speedup"], 1 / rows["speedup"])
    return f"{' to '.join(dict.fromkeys(f'{lead:.1f}×' for lead in (leads.min(), leads.max())))} apart"


def _where(chosen: pd.DataFrame, rows: pd.DataFrame) -> str:
    """Name the chosen rows by size, largest first. Neighbouring sizes with the same patterns are joined."""
    patterns = {
        size: _patterns(group[group.index.isin(chosen.index)], group) for size, group in rows.groupby("size")
    }
    parts = []
    for words, neighbours in groupby(patterns, patterns.__getitem__):
        sizes: list[Any] = list(neighbours)
        span = " to ".join(dict.fromkeys(map(_power_of_two, (sizes[0], sizes[-1]))))
        if words:
            parts.append(f"{words} at {span} {rows['unit'].iloc[0]}" if sizes[0] else words)
    return "; ".join(reversed(parts))


def _power_of_two(size: float) -> str:
    if size >= 2**20:
        return f"{size / 2**20:,.0f}M"
    return f"{size / 2**10:.0f}K" if size >= 2**10 else f"{size:.0f}"


def _patterns(chosen: pd.DataFrame, rows: pd.DataFrame) -> str:
    """Name the chosen rows among the rows of one size, or return no text if none is chosen."""
    if chosen.empty:
        return ""
    if len(chosen) == len(rows):
        return "every case"
    names, others = chosen["pattern"].unique(), rows["pattern"].drop(chosen.index).unique()
    if set(names) & set(others) or "" in {*names, *others} or min(len(names), len(others)) > MOST_NAMES:
        return f"{len(chosen)} of the {len(rows)} cases"
    return _listed(names) if len(names) <= len(others) else f"all but {_listed(others)}"


def _listed(names: Sequence[str]) -> str:
    *first, last = (f'"{name}"' for name in names)
    return f"{', '.join(first)} and {last}" if first else last
