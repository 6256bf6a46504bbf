"""The median and its confidence interval, from order statistics, which assume no distribution."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy.special import bdtr

CONFIDENCE = 0.95


class Estimate(NamedTuple):
    median: float
    lo: float
    hi: float

    @property
    def relative_half_width(self) -> float:
        return (self.hi - self.lo) / 2 / self.median if self.median else 0.0


def estimate(samples: Sequence[float] | np.ndarray) -> Estimate:
    """Return the median and its 95% interval. Under 6 samples cannot reach 95%, and give their range."""
    ordered = np.sort(samples)
    # This is the binomial distribution. Importing scipy.stats for it would add a second to a worker's start.
    tails = bdtr(np.arange(len(ordered) // 2), len(ordered), 0.5)
    outside = max(0, int((tails < (1 - CONFIDENCE) / 2).sum()) - 1)
    return Estimate(float(np.median(ordered)), float(ordered[outside]), float(ordered[-1 - outside]))
