"""Comparing two predictions, which were both priced with the same draws of the model's unknowns."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from perfkit.stats.judging import Judgement, verdict_of

COVERAGE = 0.8
ASSUMED_RANGES = (
    "The interval comes from the ranges of the model's constants, which are partly assumed, "
    "and from the model's errors on timings that it was not fitted to."
)


def middle_of(draws: np.ndarray) -> tuple[float, float]:
    """Return the interval that holds `COVERAGE` of the draws."""
    lo, hi = np.quantile(draws, [(1 - COVERAGE) / 2, (1 + COVERAGE) / 2])
    return float(lo), float(hi)


def judge_predicted(baseline: Mapping[Any, Any], row: Mapping[Any, Any], margin: float) -> Judgement:
    """Judge the speed-up of one predicted row over another. What they share cancels in each draw."""
    speedup = baseline["time_us"] / row["time_us"]
    if row is baseline:
        lo = hi = 1.0
    elif all(isinstance(side.get("draws_us"), list | np.ndarray) for side in (baseline, row)):
        lo, hi = middle_of(np.divide(baseline["draws_us"], row["draws_us"]))
    else:
        # A table from a CSV file has lost its draws, so only the widest interval is safe.
        lo, hi = baseline["time_lo_us"] / row["time_hi_us"], baseline["time_hi_us"] / row["time_lo_us"]
    lo, hi = min(lo, speedup), max(hi, speedup)
    return Judgement(speedup, lo, hi, verdict=verdict_of(lo, hi, margin))
