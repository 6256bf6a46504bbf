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
from perfkit.show.findings.winners import factors, span
from perfkit.show.report.parts import count

# A comparison with no verdict leans to one side if the likeliest speed-up is beyond this factor.
LEANING = 1.3
MOST_NAMES = 6
# The words with which a plan's note warns of wrong results.
_CHECK_WARNING = "may fail the result check"


def contests(comparison: pd.DataFrame) -> pd.DataFrame:
    """Return the rows that were compared with a baseline, with the columns of `with_sizes`."""
    is_compared = comparison["speedup"].notna() & (comparison["variant"] != comparison["baseline"])
    return with_sizes(comparison[is_compared])


def with_sizes(rows: pd.DataFrame) -> pd.DataFrame:
    """Add the two columns that place a row on a map.

    `pattern` is the case's name. `size` is its elements, or else its bytes, to the nearest power of two.
    """
    known = rows.reindex(columns=["name", "elements", "bytes"])
    unit = "elements" if known["elements"].notna().all() else "bytes"
    sizes = 2 ** np.log2(known[unit].astype(float).clip(lower=1)).round()
    return rows.assign(pattern=known["name"].fillna(""), size=sizes.fillna(0), unit=unit)


def name_of(label: str) -> str:
    """Return a variant's label, or plain words if it is the default label of one of upstream's builds."""
    names = {Variant("vendor", build=build).label: f"the {build} build" for build in BUILDS}
    return names.get(label, label)


def choice(rows: pd.DataFrame, source: str) -> list[str]:
    """Say what the verdicts recommend. A second sentence covers the smaller cases, if they differ."""
    start = f"Recommendation, as {source}:"
    winners = {name: won for name, won in _wins(rows).items() if len(won)}
    has_unclear = (rows["verdict"] == "unclear").any()
    if len(winners) == 2:
        name, largest = _largest_cases(rows)
        if largest.empty:
            return [f"{start} choose between {' and '.join(winners)} by shape: {_savings(rows)}."]
        sizes = span([largest["size"].min()], rows["unit"].iloc[0], is_open=True)
        return [
            f"{start} use {name} {sizes}, where it leads by {factors(_leads(largest))}.",
            f"Below that, choose by shape: {_savings(rows[rows['size'] < largest['size'].min()])}.",
        ]
    if winners:
        ((name, won),) = winners.items()
        rest = ", though some cases have no verdict" if has_unclear else ""
        return [f"{start} use {name}, which wins{_sizes(won)} by {factors(_leads(won))}{rest}."]
    if has_unclear:
        return [f"{start} there is none yet, since no case has a winner."]
    return [f"{start} use either, since the two are the same in every case."]


def condition(predictions: Sequence[Prediction]) -> str:
    """Say what a build must pass before it replaces the one that the chip ships."""
    first = predictions[0].plan
    shipped = plan(first.case, soc=first.chip).build
    other = next(side.plan for side in predictions if side.plan.build != shipped)
    risk = ", which by its source it may fail" if any(_CHECK_WARNING in note for note in other.notes) else ""
    return (
        f"Keep the {shipped} build, which the chip ships, until the {other.build} build passes the result "
        f"check on a board{risk}."
    )


def notes(predictions: Sequence[Prediction]) -> list[str]:
    """Say what the plans note about each build."""
    by_build: dict[str | None, dict[str, None]] = {}
    for prediction in predictions:
        by_build.setdefault(prediction.plan.build, {}).update(dict.fromkeys(prediction.plan.notes))
    return [f"Notes on the {build} build: {' '.join(texts)}" for build, texts in by_build.items() if texts]


def how_sure(rows: pd.DataFrame, conclusion: str) -> str:
    """Add to the conclusion where the predicted comparisons have no verdict."""
    unclear = rows[rows["verdict"] == "unclear"]
    doubt = f" and leave some cases{_sizes(unclear)} unclear" if len(unclear) else ""
    return f"{conclusion.removesuffix('.')}, and the model's constants are partly assumed{doubt}."


def runs_to_make(rows: pd.DataFrame) -> str:
    """Name the cases whose timings could overturn the predicted verdicts."""
    names = [
        f'"{row["pattern"]}" {span([row["size"]], row["unit"])}' if row["pattern"] else row["case"]
        for row in deciding_rows(rows).to_dict("records")
    ]
    return f"Timing both builds in {count(len(names), 'case')} could overturn this: {_joined(names)}."


def by_shape(rows: pd.DataFrame) -> list[str]:
    """Say where each variant wins, and where a case only leans to it."""
    challenger, baseline = _wins(rows)
    unclear = rows[rows["verdict"] == "unclear"]
    leans = {challenger: unclear["speedup"] > LEANING, baseline: unclear["speedup"] < 1 / LEANING}
    groups = {f"Use {name}": won for name, won in _wins(rows).items()}
    groups |= {f"No verdict, but leaning to {name}": unclear[chosen] for name, chosen in leans.items()}
    groups["No verdict, and close"] = unclear[~(leans[challenger] | leans[baseline])]
    groups["The same"] = rows[rows["verdict"] == "same"]
    return [
        f"{heading} ({factors(_leads(group))} apart): {_where(group, rows)}."
        for heading, group in groups.items()
        if len(group)
    ]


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


def _largest_cases(rows: pd.DataFrame) -> tuple[str, pd.DataFrame]:
    """Return one side, and the largest cases if they are all won by it or lean to it."""
    is_unclear = rows["verdict"] == "unclear"
    for (name, won), leads in zip(_wins(rows).items(), (rows["speedup"], 1 / rows["speedup"]), strict=True):
        others = rows[~(rows.index.isin(won.index) | (is_unclear & (leads > LEANING)))]
        if len(largest := rows[rows["size"] > others["size"].max()]):
            return name, largest
    return "", rows.iloc[:0]


def _savings(rows: pd.DataFrame) -> str:
    return ", and ".join(
        f"{name} wins some cases{_sizes(won)}, by up to {text(_gains_us(won).abs().max())} µs"
        for name, won in _wins(rows).items()
        if len(won)
    )


def _leads(rows: pd.DataFrame) -> pd.Series:
    return rows["speedup"].where(rows["speedup"] >= 1, 1 / rows["speedup"])


def _gains_us(rows: pd.DataFrame) -> pd.Series:
    return rows["time_us"] * (rows["speedup"] - 1)


def _sizes(rows: pd.DataFrame) -> str:
    """Return the rows' range of sizes after a space, or no text if a size is not known."""
    return f" {span(sorted(rows['size']), rows['unit'].iloc[0])}" if rows["size"].all() else ""


def _where(chosen: pd.DataFrame, rows: pd.DataFrame) -> str:
    """Name the chosen rows by size, largest first. Neighbouring sizes with the same patterns are joined."""
    patterns = {
        size: _patterns(group[group.index.isin(chosen.index)], group) for size, group in rows.groupby("size")
    }
    parts = []
    for words, neighbours in groupby(patterns, patterns.__getitem__):
        sizes: list[Any] = list(neighbours)
        if words:
            parts.append(f"{words} {span(sizes, rows['unit'].iloc[0])}" if sizes[0] else words)
    return "; ".join(reversed(parts))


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
    return _joined([f'"{name}"' for name in names])


def _joined(words: Sequence[str]) -> str:
    *first, last = words
    return f"{', '.join(first)} and {last}" if first else last
