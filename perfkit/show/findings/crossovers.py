"""From which size on a variant is faster than its baseline."""

import math
from typing import Any

import numpy as np
import pandas as pd

from perfkit.display import text
from perfkit.show.findings.prose import WORDING, Finding, together, two_digits
from perfkit.show.findings.results import about_predictions
from perfkit.show.series import (
    SERIES,
    Columns,
    listed,
    origin_of,
    points,
    require_numbers,
    rows_of,
    title,
)
from perfkit.stats.codes import why_withheld
from perfkit.stats.contenders import cell_text


def crossover(comparison: pd.DataFrame, variant: Any, x: str, by: Columns = ()) -> Finding:
    """Say from which `x` on `variant` is faster than its baseline, with the range that its intervals allow.

    Args:
        comparison: The table of `pk.compare`, `pk.compare_predictions` or `pk.decode_attention`.
        variant: A variant, its function or its label. For a table made with `by`, a value of that column.
        x: A column of numbers. Speed-ups are interpolated between its values.
        by: The column or columns that name a series.
    """
    chosen = rows_of("findings.crossover", comparison, variant)
    subject = listed(chosen["contender"]) or cell_text(variant)
    judged = chosen[chosen["verdict"].isin(list(WORDING))].dropna(subset=["speedup_lo", "speedup_hi"])
    rows = points("findings.crossover", judged, "speedup", x, by=by)
    if rows.empty:
        return Finding(" ".join([f"{subject} has no verdict against a baseline.", *why_withheld(chosen)]))
    require_numbers("findings.crossover", rows, x)
    lines = [
        f"{f'For {label}' if label else 'Overall'}, {_crossover(series.sort_values(x), subject, x)}"
        for label, series in rows.groupby(SERIES, sort=False)
    ]
    remarks = [f"This is {origin_of(rows)}.", *why_withheld(chosen), *about_predictions(rows)]
    return together(*lines, " ".join(remarks))


def _crossover(series: pd.DataFrame, subject: str, x: str) -> str:
    sizes, speedups, baseline = series[x].to_numpy(float), series["speedup"], listed(series["baseline"])
    first, last = text(series[x].iloc[0]), text(series[x].iloc[-1])

    def start(speedups: pd.Series) -> str:
        size = faster_from(sizes, speedups.to_numpy(float))
        return {-math.inf: f"{first} or less", math.inf: f"beyond {last}"}.get(size) or text(size)

    def span(highest: pd.Series, lowest: pd.Series) -> str:
        return " to ".join(dict.fromkeys([start(highest), start(lowest)]))

    if (speedups > 1).all():
        answer = f"is faster than {baseline} at every {title(x)} from {first} to {last}"
    elif speedups.iloc[-1] > 1:
        answer = f"is faster than {baseline} from {title(x)} {start(speedups)} on"
    elif (speedups > 1).any():
        answer = f"is faster than {baseline} at some values of {title(x)}, but not at the largest"
    else:
        answer = f"is not faster than {baseline} at any {title(x)} from {first} to {last}"
    sentences = [f"{subject} {answer}.", f"Its speed-up at {last} is {speedups.iloc[-1]:.2f}×."]
    # A crossover that is out of range at both ends of an interval has no range to give.
    is_inside = speedups.iloc[-1] > 1 >= speedups.min()
    paired = span(series["speedup_hi"], series["speedup_lo"])
    if is_inside or paired != start(speedups):
        sentences.append(f"The crossover's range is {paired}.")
    return " ".join(sentences)


def faster_from(sizes: np.ndarray, speedups: np.ndarray) -> float:
    """Return the size after which the speed-up stays above 1, to 2 digits. It is infinite if out of range."""
    (not_faster,) = np.nonzero(speedups <= 1)
    if not len(not_faster):
        return -math.inf
    if (last := not_faster[-1]) == len(sizes) - 1:
        return math.inf
    size = float(np.interp(1, speedups[last : last + 2], sizes[last : last + 2]))
    return float(np.clip(two_digits(size), sizes[last], sizes[last + 1]))
